#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "failure/collectives/call_log.hpp"
#include "failure/collectives/call_matcher.hpp"

namespace rankwise::failure {

/// Follows the call logs in a folder, which may still be written to, and compares the ranks' calls in bounded memory.
/// Throws Error for a damaged log.
class CallAudit {
 public:
  explicit CallAudit(std::filesystem::path folder) : folders_{std::move(folder)} {}
  /// For ranks that each have a folder of their own.
  explicit CallAudit(std::vector<std::filesystem::path> folders) : folders_(std::move(folders)) {}

  /// Reads what is new, and says whether any rank entered or left a call. Call it several times a second.
  bool poll();

  /// Whether the logs show a fault, with `cause` if one is given. Ranks that arrive later may change who is blamed.
  [[nodiscard]] bool has_fault(report::Cause cause = report::Cause::kNone) const;

  /// What each rank waits for now, by rank. Ranks that wait for nothing are left out.
  [[nodiscard]] std::vector<std::pair<int, Wait>> waits() const;

  /// The number of ranks of the job whose log was found last, or 0.
  [[nodiscard]] int world() const { return latest_.world; }

  /// The Unix time at which ranks last sent each other more than single numbers, if they ever did.
  [[nodiscard]] std::optional<double> last_exchange() const { return last_exchange_; }

  /// Reads the rest, and gives `job` its fault and its ranks their waits. A rank that has a log and no status gets one.
  /// If every rank has exited with 0, a collective that only some of them made is a fault.
  void conclude(JobStatus& job);

  /// After `conclude`: the first NaN that a rank sent, and what could not be checked.
  [[nodiscard]] std::vector<std::string> notes() const;
  [[nodiscard]] std::int64_t checked() const;
  [[nodiscard]] std::int64_t unchecked() const;

 private:
  std::vector<std::filesystem::path> folders_;
  std::map<std::filesystem::path, CallReader> readers_;
  std::map<std::string, CallMatcher> jobs_;
  CallLogOwner latest_{.world = 0};  // The owner of the log that was found last.
  std::optional<double> last_exchange_;
};

}  // namespace rankwise::failure
