#pragma once

#include <unistd.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "report/report.hpp"

namespace rankwise {

struct RunOptions {
  /// A script ending in .py, "-m" and a module, or anything executable; then its arguments.
  std::vector<std::string> program{};
  int ranks = 1;
  bool watch = false;          ///< Check the data of collectives too, and end the job at the first proven fault.
  double hang_seconds = 1800;  ///< 0 waits for ever.
  /// The interpreter for scripts and modules. If it is empty, a script is executed like any other program.
  std::filesystem::path python{};
  /// Set last, so it overrides both the inherited environment and the rank variables.
  std::map<std::string, std::string> environment{};
  /// The descriptors that get the ranks' standard output and error, tagged by rank. A negative one gets nothing.
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
  /// Keeps the evidence and each rank's logs. Without it they go to a temporary folder that is always removed.
  std::filesystem::path out{};
};

/// Runs the program on its ranks and names the first point of failure. Call it before starting threads.
///
/// Throws Error if the job cannot be started, and Interrupted after SIGINT, SIGTERM or SIGHUP, which are passed on to
/// the ranks. However it ends, even if the caller is killed, no rank and no descendant of one is left.
Report run_job(const RunOptions& options);

}  // namespace rankwise
