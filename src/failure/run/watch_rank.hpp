#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "failure/run/step_watch.hpp"
#include "report/report.hpp"

namespace rankwise::failure {

struct WatchOptions {
  std::vector<std::string> program{};
  std::filesystem::path out{};
  std::filesystem::path python{};  ///< The interpreter for scripts and modules.
  bool keep_stdout_free = false;   ///< Sends the program's standard output to standard error.
  StepWatch steps{};               ///< Used by the first rank only, with the folders of its launch.
};

struct WatchedRank {
  report::Report report;  ///< Covers only this rank, which may be a victim.
  int wait_status = 0;
};

/// Runs the program as the one rank that another launcher started, and keeps its evidence under `out`. Signals are
/// passed on to it, and it does not outlive the caller. Leaves those signals blocked.
WatchedRank watch_rank(const WatchOptions& options);

}  // namespace rankwise::failure
