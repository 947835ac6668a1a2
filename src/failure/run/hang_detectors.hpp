#pragma once

#include <ctime>
#include <map>

#include "failure/blame/rank_status.hpp"
#include "process/rank_group.hpp"

// The three signs by which JobMonitor knows a hang. Times are seconds since the job's start.
namespace rankwise::failure {

using Waits = std::vector<std::pair<int, Wait>>;

/// Tells how long a job has shown no sign of progress.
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

/// Tells when a job prints nothing and uses almost no processor time.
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

/// Finds the hang that processor time hides: MPI and NCCL wait by spinning.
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
