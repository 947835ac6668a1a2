#include "failure/run/hang_detectors.hpp"

#include <cmath>
#include <set>

#include "base/proc.hpp"
#include "failure/blame/stall.hpp"
#include "failure/evidence/native_stack.hpp"
#include "process/process_tree.hpp"

namespace rankwise::failure {
namespace {

constexpr double kSamples = 8;
constexpr double kIdleRankShare = 0.005;

// The share of one core below which a job is idle. Not zero, because the heartbeat threads of a blocked rank still run.
constexpr double kIdleJobShare = 0.03;
// A loop that sleeps for a millisecond between two polls of a file or a store uses less than this share.
constexpr double kPollingShare = 0.15;

// TensorPipe, which carries RPC, polls whether or not anything is sent. The store's server answers the ranks that poll.
bool is_service_thread(const std::string& name) {
  return name == "TP_SHM_reactor" || name == "TP_IBV_reactor" || name.starts_with("pt_tcpstore");
}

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

double IdleDetector::working_seconds(pid_t supervisor, double interval) {
  const auto per_second = static_cast<double>(sysconf(_SC_CLK_TCK));
  std::map<pid_t, clock_t> before = std::exchange(thread_ticks_, {});
  clock_t total = 0;
  for (const pid_t pid : process::process_tree(supervisor, process::children_by_parent())) {
    const base::ProcStat stat = base::stat_of(pid);
    total += stat.ticks + stat.reaped_ticks;
    for (const base::ProcStat& thread : base::threads_of(pid)) {
      thread_ticks_[thread.id] = thread.ticks;
      const clock_t used = thread.ticks - before[thread.id];
      const bool is_slight = static_cast<double>(used) < kPollingShare * interval * per_second;
      polling_ticks_ +=
          is_service_thread(thread.name) || (thread.id == pid && is_slight && base::is_asleep(pid)) ? used : 0;
    }
  }
  return static_cast<double>(total - polling_ticks_) / per_second;
}

bool IdleDetector::is_idle(pid_t supervisor, double now) {
  if (limit_ <= 0 || supervisor == 0 || now < sampled_ + std::min(1.0, limit_ / 4)) {
    return false;
  }
  const double cpu = working_seconds(supervisor, now - std::exchange(sampled_, now));
  // The total falls when a process ends and no parent in the tree reaps it. Such an exit is activity too.
  if (std::exchange(was_active_, false) || std::abs(cpu - cpu_when_quiet_) >= kIdleJobShare * limit_) {
    quiet_since_ = now;
    cpu_when_quiet_ = cpu;
  }
  return now - quiet_since_ >= limit_;
}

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
    if (used >= 0 && used < kIdleRankShare * interval && !base::status_of(worker).is_running) {
      is_any_idle = true;
    } else {
      busy.push_back(worker);
    }
  }
  return is_any_idle && !busy.empty() &&
         std::ranges::all_of(busy, [](pid_t worker) { return is_communicating(stack_of(worker).frames); });
}

}  // namespace rankwise::failure
