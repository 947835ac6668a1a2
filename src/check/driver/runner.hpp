#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "check/driver/other_hosts.hpp"
#include "check/driver/piped_input.hpp"
#include "check/driver/protection.hpp"
#include "check/trace/reader.hpp"
#include "check/trace/settings.hpp"
#include "failure/blame/rank_status.hpp"
#include "process/fork_server.hpp"
#include "process/workspace.hpp"
#include "report/report.hpp"

namespace rankwise::check {

/// A program and the number of ranks to start it on. 0 starts it once, to spawn its own.
struct Subject {
  std::vector<std::string> command;
  int ranks = 0;
  std::string files_of{};  ///< If set, the earlier run with whose files this one starts. See Runner::keep_files.
};

/// Within a run with RecordSettings::zoomed_step: the logs of its operators.
inline constexpr const char* kOperatorsFolder = "operators";

/// Shows the user the current activity. Called about ten times a second.
using Progress = std::function<void(const std::string& activity)>;

/// What the collectives showed in a run that reached its end.
struct CollectiveEvidence {
  std::optional<failure::CallFault> fault;
  std::vector<std::string> notes;
  std::optional<double> last_exchange;  ///< As CallAudit::last_exchange.
};

struct Recording {
  std::vector<Run> runs;
  std::optional<report::Finding> failure;
  std::optional<std::string> inconclusive_reason;  ///< Set if the failure is not the program's fault.
  CollectiveEvidence collectives;
  /// What was recorded, if the failure is only that ranks wait for others that have been stopped after their steps.
  std::vector<Run> stopped_early{};
  std::string last_line{};            ///< Of the first rank that printed anything.
  bool has_failed_assertion = false;  ///< It failed with an AssertionError after it had called a model.
};

/// Records runs into a workspace, each from the same files and with its writes kept from the user's.
class Runner {
 public:
  /// Starts importing the libraries of `first`, the program of most runs. Without `hang_seconds`, a run that still uses
  /// the processor gets more time than an idle one.
  Runner(process::Workspace& workspace, const std::filesystem::path& python, const std::vector<std::string>& first,
         const process::Environment& environment, std::optional<double> hang_seconds, Progress progress);

  /// Why no run may be started, if the user's files cannot be protected.
  [[nodiscard]] std::optional<std::string> refusal_reason() const { return protection_.refusal_reason(); }

  /// Lets what later runs write outlast them. Returns the reason if that cannot be.
  std::optional<std::string> keep_files() { return protection_.keep_files(workspace_.claim("trial")); }

  /// Records into the folder `name`, replacing an earlier run of that name. The run ends early once `is_enough` returns
  /// true for its folder. Throws Error for a failure that is not the program's, such as a full disk.
  Recording record(const std::string& name, const Subject& subject, RecordSettings settings,
                   const std::function<bool(const std::filesystem::path&)>& is_enough = {},
                   const nlohmann::json& more_conditions = nlohmann::json::object());

  [[nodiscard]] process::Workspace& workspace() const { return workspace_; }
  void show(const std::string& activity);
  /// Set if the program's launcher must be started on each of several hosts.
  std::optional<OtherHosts> other_hosts;

  /// Set by a recording with `has_failed_assertion`.
  bool has_seen_failed_assertion = false;

  /// Notes for the report on writes that could not be redirected in the runs so far.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  process::Workspace& workspace_;
  std::optional<double> hang_seconds_;
  Progress progress_;
  std::map<std::string, std::string> environment_;
  process::ForkServer server_;
  Protection protection_;
  std::filesystem::path cache_;
  PipedInput input_;
  std::vector<std::string> notes_;
  std::multimap<std::filesystem::path, std::filesystem::path> noise_folders_;  // By their baseline.
};

}  // namespace rankwise::check
