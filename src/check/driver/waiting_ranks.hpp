#pragma once

#include "check/driver/runner.hpp"

namespace rankwise::check {

/// The recorder stops each rank after its own steps, while other ranks may still wait for it in a collective. This
/// tells, over the runs of one side of a check, whether that waiting is the program's fault.
class WaitingRanks {
 public:
  /// Whether `recording` is the first in which ranks wait. If so, it must be repeated with more steps, which shows
  /// whether their collectives complete.
  bool is_first_wait(const Recording& recording);

  /// Clears the failure if the waiting ranks have skipped a step or have got further than the first time, so that the
  /// runs can be compared. Otherwise rewords it.
  [[nodiscard]] Recording resolve(Recording recording) const;

  [[nodiscard]] bool were_seen() const { return first_calls_.has_value(); }

 private:
  std::optional<std::string> first_calls_;
};

}  // namespace rankwise::check
