#pragma once

#include <optional>
#include <string>

#include "check/driver/runner.hpp"

namespace rankwise::check {

/// The recorder stops each rank after its own steps, and others may still need it. This tells, over the runs of one
/// side of a check, whether their waiting is the program's fault.
class WaitingRanks {
 public:
  /// Whether ranks wait in `recording` for the first time. It must then be made again with more steps, which shows
  /// what their calls meet.
  bool are_new(const Recording& recording);

  /// Takes the failure from a recording in which the waiting ranks have skipped a step, or have got further than the
  /// first time. Its runs can be compared.
  [[nodiscard]] Recording settle(Recording recording) const;

  [[nodiscard]] bool were_seen() const { return first_calls_.has_value(); }

 private:
  std::optional<std::string> first_calls_;
};

}  // namespace rankwise::check
