#pragma once

#include <map>
#include <utility>
#include <vector>

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

using Waits = std::vector<std::pair<int, Wait>>;

/// Tells how long a job has shown no sign of progress. Times are seconds since its start.
class StallClock {
 public:
  /// The rank of output whose writer is unknown, such as that of ranks which the program spawned.
  static constexpr int kAnyRank = -1;

  void note_output(int rank, double now) { printed_[rank] = now; }
  void note_call(double now) { called_ = now; }

  /// The time since any rank entered or left a call.
  [[nodiscard]] double without_calls(double now) const { return now - called_; }

  /// The time since the last call, or since the last output of a rank that could end one of the `waits`. With no waits,
  /// any rank's output counts.
  [[nodiscard]] double stalled_for(const Waits& waits, double now) const;

 private:
  std::map<int, double> printed_;
  double called_ = 0;
};

}  // namespace rankwise::failure
