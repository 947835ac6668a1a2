#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// Follows the logs of calls in a folder, which may still be written to, and holds the ranks' calls against each
/// other in bounded memory. Throws Error for a damaged log.
class CallAudit {
 public:
  explicit CallAudit(std::filesystem::path folder);
  /// For ranks that each have a folder of their own.
  explicit CallAudit(std::vector<std::filesystem::path> folders);
  ~CallAudit();

  /// Reads what is new, and says whether any rank entered or left a call. Call it several times a second.
  bool poll();

  /// Whether a fault is proven. Ranks that are yet to arrive may still change who is blamed.
  /// With a `cause`, the first fault must have it.
  [[nodiscard]] bool has_fault(report::Cause cause = report::Cause::kNone) const;

  /// What each rank waits for now, by rank. Ranks that wait for nothing are left out.
  [[nodiscard]] std::vector<std::pair<int, Wait>> waits() const;

  /// The number of ranks of the job whose log was found last, or 0.
  [[nodiscard]] int world() const;

  /// The Unix time at which ranks last sent each other more than single numbers, if they ever did.
  [[nodiscard]] std::optional<double> last_exchange() const;

  /// Reads the rest, and gives `job` its fault and its ranks their waits. A rank that has a log and no story gets
  /// one. If every rank has exited with 0, a collective that only some of them made is a fault.
  void conclude(JobStatus& job);

  /// After `conclude`: the first NaN that a rank sent, and what could not be checked.
  [[nodiscard]] std::vector<std::string> notes() const;
  [[nodiscard]] std::int64_t checked() const;
  [[nodiscard]] std::int64_t unchecked() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rankwise::failure
