#pragma once

#include "check/driver/runner.hpp"
#include "failure/run/job_monitor.hpp"

namespace rankwise::check {

/// What a check adds to the monitoring of any job: a growing trace counts as progress, the recorder may ask for the
/// run's end, and ranks must not wait for one that the recorder has stopped.
class RunMonitor {
 public:
  RunMonitor(std::filesystem::path trace, failure::LiveJob& job, const failure::MonitorOptions& options);

  struct Outcome {
    std::optional<report::Finding> failure;
    CollectiveEvidence collectives;
    failure::JobStatus processes;  ///< From the processes' exits and output alone.
  };

  /// Returns when the run is over, or when `is_enough`, which is called about ten times a second, returns true. The
  /// caller ends the processes.
  Outcome watch(const std::function<bool()>& is_enough);

 private:
  void note_trace_growth();
  [[nodiscard]] bool waits_for_stopped_rank() const;
  bool cannot_go_on();
  Outcome conclude(failure::Ending ending, bool was_cut_short);

  std::filesystem::path trace_;
  failure::LiveJob& job_;
  failure::CallAudit audit_;
  failure::JobMonitor monitor_;
  std::map<std::filesystem::path, std::uintmax_t> log_sizes_;
  double last_change_ = 0;  // When the trace last grew, or was last searched for stopped ranks.
};

}  // namespace rankwise::check
