#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "check/settings.hpp"
#include "check/watched.hpp"
#include "launch/fork_server.hpp"
#include "launch/workspace.hpp"
#include "report/report.hpp"
#include "trace/reader.hpp"

namespace rankwise {

/// A program and the number of ranks to start it on. 0 starts it once, to spawn its own.
struct Subject {
  std::vector<std::string> command;
  int ranks = 0;
};

/// Tells the user what is going on.
struct Observer {
  std::function<void(const std::string& activity)> progress;  ///< Called about ten times a second.
  std::function<void(const std::string& warning)> warn;
};

struct Recording {
  std::vector<Run> runs;
  std::optional<Finding> failure;
  Watched watched;
};

/// Records runs into a workspace, each from the same files and with its writes kept from the user's.
class Runner {
 public:
  /// Starts importing the libraries of `first`, the program that it will mostly run.
  Runner(Workspace& workspace, const std::filesystem::path& python, const std::vector<std::string>& first,
         double hang_seconds, Observer observer);

  /// Records into the folder `name`, replacing an earlier run of that name. Throws Error when the trouble is not the
  /// program's: a full disk, or a launcher that could not start it.
  Recording record(const std::string& name, const Subject& subject, RecordSettings settings);

  /// Without a sandbox: a file that a run changed and that could not be put back, which a later run may have read.
  [[nodiscard]] const std::optional<std::filesystem::path>& leak() const { return leak_; }

 private:
  SandboxPlan sandbox_for(const std::filesystem::path& folder, const std::vector<std::string>& command) const;

  Workspace& workspace_;
  double hang_seconds_;
  Observer observer_;
  std::optional<std::string> unprotected_;
  std::optional<std::filesystem::path> leak_;
  ForkServer server_;
};

}  // namespace rankwise
