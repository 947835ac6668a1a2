#pragma once

#include "check/judge/verdict.hpp"

// Compares, judges and explains two whole traces, and describes how they were made. `check` and `diff` share it.
namespace rankwise::check {

enum class Side : std::uint8_t { kActual, kReference };
/// The value of Finding::run.
inline const char* name_of(Side side) { return side == Side::kActual ? "actual" : "reference"; }

inline report::Report inconclusive(std::string reason) {
  return {.verdict = Verdict::kInconclusive, .reason = std::move(reason)};
}

/// Pairs the runs of two traces in order. A trace has several runs if the program spawns ranks several times. The runs
/// must outlive the comparison.
class TraceComparison {
 public:
  TraceComparison(const std::vector<Run>& reference, const std::vector<Run>& actual);

  /// `runs` repeat the reference with noise of `units`.
  void add_noise(const std::vector<Run>& runs, int units = 1);

  /// The worst judgement of any pair of runs, with its findings and with the counts of all pairs. Afterwards
  /// Run::wanted lists what this judgement has lacked.
  [[nodiscard]] Judgement judge(const JudgeOptions& options) const;

  /// Comparison::unaligned of all pairs of runs.
  [[nodiscard]] std::vector<RecordedTensor> unaligned() const;
  /// Null unless each trace has exactly one run.
  [[nodiscard]] const Comparison* only() const { return comparisons_.size() == 1 ? comparisons_.data() : nullptr; }

 private:
  std::vector<Comparison> comparisons_;
  std::vector<Noise> noises_;
  std::string unpaired_reason_;
};

/// Lists the legitimate differences that the recorder removed from either run.
void add_neutralised(const std::vector<Run>& reference, const std::vector<Run>& actual, report::Report& report);

/// Whether one program ran twice on the same number of ranks.
bool is_repeat(const std::vector<Run>& reference, const std::vector<Run>& actual, const JudgeOptions& options);

/// Sets the report's basis. The headline of a passing repeat says that no ranks were compared with one process.
void add_basis(const std::vector<Run>& reference, const std::vector<Run>& actual, const JudgeOptions& options,
               report::Report& report);

/// Keeps only the first finding, with a cause that a further run has shown. Its old summary becomes the detail `label`.
void replace_cause(report::Report& report, Cause cause, const char* summary, const char* label = "this time");

/// Rewrites a mismatch that is gone when `side` is not compiled.
void blame_compiler(report::Report& report, Side side);

/// The detail of a fact that any of the runs noticed.
std::optional<std::string> fact_of(const std::vector<Run>& runs, const std::string& name);

/// What a report lists if clipping may hide a wrong factor.
report::Unchecked unchecked_scale();

}  // namespace rankwise::check
