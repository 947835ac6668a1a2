#pragma once

#include <algorithm>
#include <cmath>

#include "launch/process_tree.hpp"

namespace rankwise {

/// Decides when the caller's descendants have stopped making progress. Times are seconds since the job's start.
class HangDetector {
 public:
  explicit HangDetector(double limit_seconds) : limit_(limit_seconds) {}

  void note_output() { printed_ = true; }

  bool hung(double now) {
    if (limit_ <= 0 || now < next_sample_) {
      return false;
    }
    next_sample_ = now + std::min(1.0, limit_ / 4);
    const double cpu = descendant_cpu_seconds();
    // The total falls when a process ends and nobody accounts for it, which is also a sign of life.
    if (printed_ || std::abs(cpu - cpu_when_quiet_) >= kIdleShare * limit_) {
      printed_ = false;
      quiet_since_ = now;
      cpu_when_quiet_ = cpu;
    }
    return now - quiet_since_ >= limit_;
  }

 private:
  // Not zero, because the heartbeat and polling threads of a blocked rank still run.
  static constexpr double kIdleShare = 0.03;

  double limit_;
  double next_sample_ = 0;
  double quiet_since_ = 0;
  double cpu_when_quiet_ = 0;
  bool printed_ = true;
};

}  // namespace rankwise
