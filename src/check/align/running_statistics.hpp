#pragma once

#include "check/align/pass_matcher.hpp"

namespace rankwise::check {

/// Each rank's BatchNorm keeps running statistics of its own, and the reference has those of the first.
class RunningStatistics {
 public:
  explicit RunningStatistics(const Comparison& comparison);

  /// Whether `pass` is an evaluation with other statistics than the reference's.
  [[nodiscard]] bool are_own_in(const Pass& pass) const;

 private:
  const Comparison& comparison_;
  std::optional<int> averaged_;  // The iteration from which the first rank has an average of all ranks' statistics.
  std::set<int> kept_models_;    // Those that are not trained, and whose statistics change.
};

}  // namespace rankwise::check
