#pragma once

#include <vector>

#include "check/noise/limits.hpp"

// A tensor pair held against its limit.
namespace rankwise::check {

struct JudgedPair {
  const TensorPair* pair = nullptr;
  Limit limit;
  double ratio = 0;         ///< The error over the limit.
  bool is_partial = false;  ///< The ranks' copies are wrong one by one, and their sum or mean is right.

  [[nodiscard]] bool is_wrong() const { return ratio > 1; }
  /// Whether two ranks' copies of the same elements differ by more than the limit.
  [[nodiscard]] bool copies_disagree() const;
};

/// Pairs of one iteration, in order of execution.
using JudgedPairs = std::vector<const JudgedPair*>;

JudgedPairs wrong_in(const JudgedPairs& iteration, Phase phase);

/// Whether `iteration` has gradients and they are all right.
bool gradients_are_right(const JudgedPairs& iteration);

}  // namespace rankwise::check
