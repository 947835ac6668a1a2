#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "failure/collectives/call_audit.hpp"

namespace rankwise::testing {

/// What PyTorch's MultiProcessTestCase knows of one of its ranks.
struct HarnessRank {
  pid_t pid = 0;
  std::optional<int> exit_code{};  ///< Negative for a signal, as in multiprocessing. Absent while it runs.
  std::optional<double> ended{};   ///< When that or its traceback was first seen, in Unix seconds.
  std::string traceback{};         ///< What it sent through its pipe.
};

/// Ranks that such a harness has started, and that keep evidence in a folder.
class HarnessJob {
 public:
  explicit HarnessJob(const std::filesystem::path& evidence) : evidence_(evidence), audit_(evidence) {}

  /// Follows the ranks' calls. Call it several times a second.
  void poll() { audit_.poll(); }

  /// Asks the ranks that still run for their stacks, and names the first point of failure. It ends no process. The
  /// `excused` exit codes, such as those of skips, count as 0.
  report::Report conclude(const std::vector<HarnessRank>& ranks, const std::set<int>& excused, bool hung);

 private:
  std::filesystem::path evidence_;
  failure::CallAudit audit_;
};

}  // namespace rankwise::testing
