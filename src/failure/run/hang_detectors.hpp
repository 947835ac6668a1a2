#pragma once

#include <sys/types.h>

#include <map>
#include <vector>

#include "process/rank_group.hpp"

namespace rankwise::failure {

/// Finds the hang that processor time hides: MPI and NCCL wait by spinning. Times are seconds since the job's start.
///
/// A job is hung if for the whole limit some rank has been idle, and every other was inside a communication library at
/// each sample. A job in which all ranks spin cannot be told from one that only communicates.
class SpinDetector {
 public:
  explicit SpinDetector(double limit_seconds) : limit_(limit_seconds) {}

  /// `silent_for` is the time since the last output or call.
  bool hung(const std::vector<process::RankProcess>& ranks, double silent_for, double now);

 private:
  bool looks_stuck(const std::vector<process::RankProcess>& ranks, double interval);

  double limit_;
  double sampled_ = 0;
  double stuck_since_ = 0;
  std::map<pid_t, double> cpu_seconds_;
};

}  // namespace rankwise::failure
