#pragma once

#include <chrono>

#include "check/steps/step_log.hpp"
#include "check/watch/step_rules.hpp"

namespace rankwise::check {

/// Reads the ranks' step logs as they grow, and holds each step against the rules. Its memory does not grow with the
/// job.
class StepAudit {
 public:
  using Folders = std::vector<std::filesystem::path>;

  /// Judges some of what is new, and returns whether more may be waiting. Throws Error for a damaged log.
  bool poll(const Folders& folders);
  /// Judges all that is left. If the job `has_failed`, a NaN that no step followed may be why.
  void conclude(const Folders& folders, bool has_failed);

  /// The faults are those of the earliest step that has any.
  [[nodiscard]] const RuleResults& results() const { return results_; }
  /// The most steps that were judged of one optimizer.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

 private:
  struct Optimizer {
    int world = 1;
    std::chrono::steady_clock::time_point first_seen = std::chrono::steady_clock::now();
    std::map<int, std::int64_t> latest;  // By rank.
    std::map<std::int64_t, WatchedStep> waiting;
    std::int64_t next = 0;
    std::int64_t judged = 0;
    CopiesRule copies;
    OwnSumsRule sums;
    NonFiniteRule non_finite;
  };

  void add(const WatchedRankId& id, StepRecord record);
  void judge(Optimizer& optimizer, bool is_last);

  StepLogReader reader_;
  std::map<std::tuple<int, int, std::string>, Optimizer> optimizers_;  // By world size, job and name.
  WatchedStep unfinished_;
  RuleResults results_;
  std::int64_t steps_ = 0;
  std::int64_t missed_ = 0;
};

}  // namespace rankwise::check
