#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "check/driver/protection.hpp"
#include "check/driver/settings.hpp"
#include "check/driver/watched.hpp"
#include "check/trace/reader.hpp"
#include "process/fork_server.hpp"
#include "process/workspace.hpp"
#include "report/report.hpp"

namespace rankwise::check {

/// A program and the number of ranks to start it on. 0 starts it once, to spawn its own.
struct Subject {
  std::vector<std::string> command;
  int ranks = 0;
};

/// Tells the user what is going on. It is called about ten times a second.
using Progress = std::function<void(const std::string& activity)>;

struct Recording {
  std::vector<Run> runs;
  std::optional<report::Finding> failure;
  std::optional<std::string> excuse;  ///< Why the failure is not the program's fault, if so.
  Watched watched;
  /// What was recorded, if the failure is only that ranks wait for others that have been stopped after their steps.
  std::vector<Run> stopped_early{};
};

/// Records runs into a workspace, each from the same files and with its writes kept from the user's.
class Runner {
 public:
  /// Starts importing the libraries of `first`, the program that it will mostly run. Without `hang_seconds`, a run
  /// that still uses the processor gets longer than one that is idle.
  Runner(process::Workspace& workspace, const std::filesystem::path& python, const std::vector<std::string>& first,
         std::optional<double> hang_seconds, Progress progress);

  /// Why no run may be started, if so.
  [[nodiscard]] std::optional<std::string> obstacle() const { return protection_.obstacle(); }

  /// Records into the folder `name`, replacing an earlier run of that name. The run is ended early once `is_enough`
  /// says so of its folder. Throws Error when the trouble is not the program's: a full disk, or a launcher that could
  /// not start it.
  Recording record(const std::string& name, const Subject& subject, RecordSettings settings,
                   const std::function<bool(const std::filesystem::path&)>& is_enough = {});

  /// What became of the writes of the runs so far, where they were not simply redirected.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  process::Workspace& workspace_;
  std::optional<double> hang_seconds_;
  Progress progress_;
  std::map<std::string, std::string> environment_;
  process::ForkServer server_;
  Protection protection_;
  std::vector<std::string> notes_;
};

}  // namespace rankwise::check
