#pragma once

#include <sys/types.h>

#include <ctime>
#include <map>

namespace rankwise::process {

/// Tells when a job prints nothing and uses almost no processor time. Times are seconds since the job's start.
class IdleDetector {
 public:
  /// A limit of 0 means never.
  explicit IdleDetector(double limit_seconds) : limit_(limit_seconds) {}

  void note_activity() { was_active_ = true; }

  /// Whether the descendants of `supervisor` have been idle for the whole limit.
  bool is_idle(pid_t supervisor, double now);

 private:
  /// The job's processor time so far, without the time spent in polling.
  double working_seconds(pid_t supervisor, double interval);

  double limit_;
  double sampled_ = 0;
  double quiet_since_ = 0;
  double cpu_when_quiet_ = 0;
  bool was_active_ = true;
  std::map<pid_t, clock_t> thread_ticks_;
  clock_t polling_ticks_ = 0;
};

}  // namespace rankwise::process
