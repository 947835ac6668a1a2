#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <optional>

#include "check/driver/watched.hpp"
#include "failure/blame/stall_clock.hpp"
#include "failure/collectives/call_audit.hpp"
#include "process/job.hpp"

namespace rankwise::check {

/// Follows the collectives and the progress of one run of a check, and has the run ended when it cannot go on.
class RunMonitor {
 public:
  /// Adds the evidence folder in `trace` to `job`. A noise run changes buffers on purpose, so it has no `watches_data`.
  /// `stall_seconds` is how long ranks may wait for one that shows no progress, however busy it is. 0 is for ever.
  RunMonitor(std::filesystem::path trace, bool watches_data, double stall_seconds, process::Job& job);

  /// Call it about ten times a second.
  void poll();

  /// Ends the run with no failure.
  void end_run() const;

  struct Outcome {
    std::optional<report::Finding> failure;
    Watched watched;
  };
  Outcome conclude(const process::JobResult& result);

 private:
  void note_growth(const std::filesystem::path& folder, std::string_view extension);
  bool has_stalled();
  [[nodiscard]] bool waits_for_stopped_rank() const;

  std::filesystem::path trace_;
  std::filesystem::path evidence_;
  double stall_seconds_;
  int launched_ranks_;
  bool sees_idleness_;
  failure::CallAudit audit_;
  failure::StallClock stall_;
  std::map<std::filesystem::path, std::uintmax_t> sizes_;
  std::optional<std::chrono::steady_clock::time_point> last_poll_;
  double now_ = 0;
  int quiet_polls_ = 0;  // Since the last call.
  int still_polls_ = 0;  // Since the last call or recorded event.
};

}  // namespace rankwise::check
