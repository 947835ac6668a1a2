#pragma once

#include <optional>

#include "check/judge/origin.hpp"

namespace rankwise::check {

/// A scalar that a module computes from each rank's own samples, and that enters the loss wrongly.
struct WrongPenalty {
  const Judged* judged = nullptr;
  double factor = 1;  ///< The ranks' values, weighted as their losses weight them, over the reference's.
};

/// The first such scalar of a round whose gradients are wrong. No rank's value need equal the reference's, so the
/// gradient that each value gets tells how they should add up.
std::optional<WrongPenalty> wrong_penalty(const Round& round);

}  // namespace rankwise::check
