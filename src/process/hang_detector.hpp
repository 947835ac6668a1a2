#pragma once

#include <sys/types.h>

#include <map>

namespace rankwise::process {

/// Decides when the caller's descendants have stopped making progress. Times are seconds since the job's start.
class HangDetector {
 public:
  explicit HangDetector(double limit_seconds) : limit_(limit_seconds) {}

  void note_output() { printed_ = true; }

  bool hung(double now);

 private:
  /// The processor time so far, less what went into polling.
  double working_seconds(double interval);

  double limit_;
  double sampled_ = 0;
  double quiet_since_ = 0;
  double cpu_when_quiet_ = 0;
  bool printed_ = true;
  std::map<pid_t, clock_t> thread_ticks_;
  clock_t polling_ticks_ = 0;
};

}  // namespace rankwise::process
