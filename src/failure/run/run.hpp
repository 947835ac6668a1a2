#pragma once

#include <unistd.h>

#include <filesystem>
#include <functional>
#include <map>

#include "failure/blame/rank_status.hpp"
#include "failure/run/step_watch.hpp"

namespace rankwise::process {
class ForkServer;
class Workspace;
}  // namespace rankwise::process

namespace rankwise::failure {

/// For a command whose ranks write further files into the job's folder. Each function may be empty.
struct Extension {
  std::function<void(process::Workspace&, std::map<std::string, std::string>& environment)> prepare{};
  std::function<void()> read{};  ///< Called before the job is ended, which removes a temporary folder.
  std::function<void(process::Workspace&, report::Report&)> conclude{};
};

struct RunOptions {
  /// A script ending in .py, "-m" and a module, or anything executable; then its arguments.
  std::vector<std::string> program{};
  int ranks = 1;               ///< 0 starts the program once with no rank variables.
  bool watch = false;          ///< Check the data of collectives too, and end the job at the first proven fault.
  double hang_seconds = 1800;  ///< 0 waits for ever.
  /// The interpreter for scripts and modules. If it is empty, a script is executed like any other program.
  std::filesystem::path python{};
  /// Set last, so it overrides both the inherited environment and the rank variables.
  std::map<std::string, std::string> environment{};
  /// The descriptors that get the ranks' standard output and error, tagged by rank. A negative one gets nothing.
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
  /// The folder for the evidence and each rank's logs. If it is empty, a temporary folder is used and always removed.
  std::filesystem::path out{};
  /// Forks the ranks, and gets `program` as their job's command. The caller then keeps its signal handlers.
  process::ForkServer* server = nullptr;
  std::function<void()> poll{};  ///< Called several times a second. An exception from it kills the job and propagates.
  double limit_seconds = 0;      ///< The job counts as hung after this long, however busy it is. 0 sets no limit.
  double grace_seconds = 0.4;    ///< The time after a failure in which unblocked ranks may still fail or exit.
  /// Adds what the caller alone knows of the ranks, such as failed assertions, before the first failure is named.
  std::function<void(JobStatus&)> add_evidence{};
  StepWatch steps{};
  Extension extension{};
};

/// Runs the program on its ranks and names the first point of failure. Must be called before starting threads.
///
/// Throws Error if the job cannot be started, and Interrupted after SIGINT, SIGTERM or SIGHUP, which are passed on to
/// the ranks. However the job ends, even if the caller is killed, no rank and no descendant of one is left.
report::Report run_job(const RunOptions& options);

}  // namespace rankwise::failure
