#pragma once

#include "check/judge/judged_pair.hpp"

// Judges auxiliary losses, such as a router's load-balancing term: scalars that a rank computes from its own samples.
namespace rankwise::check {

struct WrongAuxiliaryLoss {
  JudgedPair judged;
  double factor = 1;  ///< The ranks' values, weighted as their losses weight them, over the reference's.
};

/// The first auxiliary loss that enters the loss wrongly, in an iteration whose gradients are wrong. No rank's value
/// need equal the reference's, so the values are weighted by their gradients and added up.
std::optional<WrongAuxiliaryLoss> find_wrong_auxiliary_loss(const JudgedPairs& iteration);

}  // namespace rankwise::check
