#include "failure/blame/stall_clock.hpp"

#include <algorithm>
#include <set>

namespace rankwise::failure {

double StallClock::stalled_for(const Waits& waits, double now) const {
  std::set<int> awaited;
  std::set<int> blocked;
  for (const auto& [rank, wait] : waits) {
    awaited.insert(wait.awaited.begin(), wait.awaited.end());
    if (wait.certain) {
      blocked.insert(rank);
    }
  }
  double latest = called_;
  for (const auto& [rank, time] : printed_) {
    // What a blocked rank prints comes from another of its threads.
    if (rank == kAnyRank || ((awaited.empty() || awaited.contains(rank)) && !blocked.contains(rank))) {
      latest = std::max(latest, time);
    }
  }
  return now - latest;
}

}  // namespace rankwise::failure
