#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "check/driver/check.hpp"
#include "check/driver/pairing.hpp"
#include "check/driver/waiting_ranks.hpp"

namespace rankwise::check {

/// Ends a check with a report that is already decided.
struct Decided : std::exception {
  explicit Decided(report::Report decided) : report(std::move(decided)) {}
  report::Report report;
};

/// The runs of one check, and the settings with which they are recorded. The stages of the check change the settings
/// and record again. A judgement points into the runs, and is void once either side has been recorded again.
class CheckRuns {
 public:
  CheckRuns(const CheckOptions& given, process::Workspace& folder, const Progress& progress);

  /// These throw Decided if the run fails.
  void record_reference();
  void record_actual();
  void add_noise(const std::string& name, int seed, int units);

  /// A further run of either side, which replaces nothing.
  Recording try_reference(const std::string& name, RecordSettings changed,
                          const std::function<bool(const std::filesystem::path&)>& is_enough = {});
  Recording try_actual(const std::string& name, const RecordSettings& changed);

  /// Makes an uncompiled run the reference, if the program works that way. Returns the compiled one.
  std::vector<Run> uncompile_reference();

  Pairing& pairing();
  Judgement judge() { return pairing().judge(standard); }
  /// Holds other runs against the reference, by its noise. Only the report is returned, since the pairing ends.
  [[nodiscard]] report::Report judge_instead(const std::vector<Run>& others) const;
  [[nodiscard]] bool has_steps_for_waiting_ranks() const {
    return reference_waits_.were_seen() || actual_waits_.were_seen();
  }

  const CheckOptions& options;
  process::Workspace& workspace;
  Runner runner;
  RecordSettings settings;
  Standard standard;
  nlohmann::json replay = nlohmann::json::object();  ///< What the reference takes from the ranks.
  std::vector<std::string> neutralised;
  std::vector<Run> reference;
  std::vector<Run> actual;
  Watched reference_calls;
  Watched actual_calls;
  bool has_no_more_calls = false;  ///< The reference was seen to end after its recorded steps.

 private:
  void require_success(const Recording& recording, const char* side) const;

  const Progress& progress_;
  std::string reference_name_ = "reference";
  std::filesystem::path replay_file_;
  WaitingRanks reference_waits_;
  WaitingRanks actual_waits_;
  std::vector<std::pair<std::vector<Run>, int>> noise_;  // With the units of each.
  std::optional<Pairing> pairing_;
};

/// Those that the last group of ranks took.
inline int steps_of(const std::vector<Run>& runs) {
  return runs.empty() || runs.back().ranks.front().steps.empty() ? 0 : runs.back().ranks.front().steps.back().step + 1;
}

inline bool is_mismatch(const report::Report& report) { return report.verdict == report::Verdict::kMismatch; }

}  // namespace rankwise::check
