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
struct MultiProcessRank {
  pid_t pid = 0;
  std::optional<int> exit_code{};  ///< Negative for a signal, as in multiprocessing. Absent while it runs.
  std::optional<double> ended{};   ///< When its exit or traceback was first seen, in Unix seconds.
  std::string traceback{};         ///< The traceback that the rank sent through its pipe, if any.
};

/// The ranks that a MultiProcessTestCase has started, which write their evidence to one folder.
class MultiProcessJob {
 public:
  explicit MultiProcessJob(const std::filesystem::path& evidence) : evidence_(evidence), audit_(evidence) {}

  /// Reads the ranks' newly logged collectives. Call it several times a second.
  void poll() { audit_.poll(); }
  /// Whether those read so far prove a fault.
  [[nodiscard]] bool has_fault() const { return audit_.has_fault(); }

  /// Asks the ranks that still run for their stacks, and names the first point of failure. Ends no process. Exit codes
  /// in `ignored_codes`, such as those of skips, count as 0.
  report::Report diagnose(const std::vector<MultiProcessRank>& ranks, const std::set<int>& ignored_codes, bool hung);

 private:
  std::filesystem::path evidence_;
  failure::CallAudit audit_;
};

}  // namespace rankwise::testing
