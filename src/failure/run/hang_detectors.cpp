#include "failure/run/spin_detector.hpp"

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/proc.hpp"
#include "failure/blame/stall.hpp"
#include "failure/evidence/native_stack.hpp"
#include "process/process_tree.hpp"

namespace rankwise::failure {
namespace {

constexpr double kSamples = 8;
constexpr double kIdleShare = 0.005;

// The processor time of a process and its living descendants, to the nanosecond.
double cpu_seconds_of(pid_t root, const process::Children& children) {
  double seconds = 0;
  for (const pid_t pid : process::process_tree(root, children)) {
    timespec time{};
    if (clockid_t clock = 0; clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0) {
      seconds += static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9);
    }
  }
  return seconds;
}

}  // namespace

bool SpinDetector::hung(const std::vector<process::RankProcess>& ranks, double silent_for, double now) {
  if (silent_for < limit_ / kSamples || now < sampled_ + limit_ / kSamples) {
    return false;
  }
  if (!looks_stuck(ranks, now - std::exchange(sampled_, now))) {
    stuck_since_ = now;
  }
  return std::min(silent_for, now - stuck_since_) >= limit_;
}

bool SpinDetector::looks_stuck(const std::vector<process::RankProcess>& ranks, double interval) {
  const auto children = process::children_by_parent();
  std::vector<pid_t> busy;
  bool is_any_idle = false;
  for (const process::RankProcess& rank : ranks) {
    if (rank.pid <= 0 || rank.status) {
      continue;
    }
    const double total = cpu_seconds_of(rank.pid, children);
    const double used = total - std::exchange(cpu_seconds_[rank.pid], total);
    const pid_t worker = process::working_process(rank.pid, children);
    if (used >= 0 && used < kIdleShare * interval && !base::status_of(worker).is_running) {
      is_any_idle = true;
    } else {
      busy.push_back(worker);
    }
  }
  return is_any_idle && !busy.empty() &&
         std::ranges::all_of(busy, [](pid_t worker) { return is_communicating(stack_of(worker).frames); });
}

}  // namespace rankwise::failure
