#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

#include "failure/collectives/call_audit.hpp"
#include "failure/run/hang_detectors.hpp"
#include "failure/run/live_job.hpp"

namespace rankwise::failure {

/// A job is `kOverdue` if it has passed its time limit while its ranks were still making calls.
enum class Ending : std::uint8_t { kFinished, kFailed, kHung, kOverdue };

/// When a job counts as hung or failed. A time of 0 means never.
struct MonitorOptions {
  double idle_seconds = 0;     ///< The time with no output, no call and almost no processor use.
  double stall_seconds = 0;    ///< The time that ranks wait for others which show no progress, busy or not.
  double limit_seconds = 0;    ///< The job's total time.
  double grace_seconds = 0;    ///< The time after a failure in which unblocked ranks may still fail or exit.
  bool ends_at_fault = false;  ///< A proven fault in the ranks' calls is a failure.
  bool sees_ranks = true;      ///< False when daemons start the ranks, whose processor time is then unknown.
};

/// Decides when a job is over, for `check`, `run` and the test plugins. The caller ends the processes.
class JobMonitor {
 public:
  JobMonitor(LiveJob& job, CallAudit& audit, const MonitorOptions& options);

  /// Returns when every rank has exited with 0, the job has hung, it has failed and the grace time is over, or `poll`
  /// returns an ending. `poll` is called about 40 times a second, and may throw. Throws Interrupted.
  Ending watch(const std::function<std::optional<Ending>()>& poll);

  /// For `poll`: a rank has shown progress other than by output or a call.
  void note_progress(int rank) { stall_.note_output(rank, now_); }
  /// Seconds since the job's start, without those in which the caller was suspended.
  [[nodiscard]] double now() const { return now_; }
  [[nodiscard]] double seconds_without_calls() const { return stall_.without_calls(now_); }
  [[nodiscard]] const Waits& waits() const { return waits_; }

 private:
  void step();
  [[nodiscard]] bool is_running(int rank) const;
  [[nodiscard]] bool is_blocked(int rank) const;
  [[nodiscard]] bool is_awaited(int rank) const;
  bool has_lingering_failure();
  bool has_hung();
  [[nodiscard]] bool has_settled() const;
  [[nodiscard]] bool awaits_arrivals(double failed) const;

  LiveJob& job_;
  CallAudit& audit_;
  MonitorOptions options_;
  int processes_;
  StallClock stall_;
  IdleDetector idleness_;
  SpinDetector spinning_;
  Waits waits_;  // The waits of the ranks that still run.
  std::chrono::steady_clock::time_point last_step_ = std::chrono::steady_clock::now();
  double now_ = 0;
  double next_audit_ = 0;
  double last_linger_check_ = 0;
};

}  // namespace rankwise::failure
