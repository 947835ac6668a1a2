#include "process/idle_detector.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/proc.hpp"
#include "process/process_tree.hpp"

namespace rankwise::process {
namespace {

// The share of one core below which a job is idle. Not zero, because the heartbeat threads of a blocked rank still run.
constexpr double kIdleShare = 0.03;
// A loop that sleeps for a millisecond between two polls of a file or a store uses less than this share.
constexpr double kPollingShare = 0.15;

// TensorPipe, which carries RPC, polls whether or not anything is sent. The store's server answers the ranks that poll.
bool is_service_thread(const std::string& name) {
  return name == "TP_SHM_reactor" || name == "TP_IBV_reactor" || name.starts_with("pt_tcpstore");
}

}  // namespace

double IdleDetector::working_seconds(pid_t supervisor, double interval) {
  const auto per_second = static_cast<double>(sysconf(_SC_CLK_TCK));
  std::map<pid_t, clock_t> before = std::exchange(thread_ticks_, {});
  clock_t total = 0;
  for (const pid_t pid : process_tree(supervisor, children_by_parent())) {
    const base::ProcStat process = base::stat_of(pid);
    total += process.ticks + process.reaped_ticks;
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
  if (std::exchange(was_active_, false) || std::abs(cpu - cpu_when_quiet_) >= kIdleShare * limit_) {
    quiet_since_ = now;
    cpu_when_quiet_ = cpu;
  }
  return now - quiet_since_ >= limit_;
}

}  // namespace rankwise::process
