#pragma once

#include <nlohmann/json.hpp>

#include "check/driver/check.hpp"
#include "check/driver/kept_reference.hpp"
#include "check/driver/shared_runs.hpp"
#include "check/driver/trace_comparison.hpp"
#include "check/driver/waiting_ranks.hpp"

// The state that the stages of a check share: its recorded runs, and the settings for the next ones.
namespace rankwise::check {

/// A run's name is also its folder in the workspace. These are the names that more than one function uses.
namespace run_names {
inline constexpr const char* kReference = "reference";
inline constexpr const char* kActual = "actual";
inline constexpr const char* kReferenceEager = "reference-eager";
}  // namespace run_names

/// Thrown to end a check before its runs can be judged.
struct EarlyVerdict : std::exception {
  explicit EarlyVerdict(report::Report verdict) : report(std::move(verdict)) {}
  report::Report report;
};

/// A judgement points into the runs, so it is invalid once either side has been recorded again.
class CheckRuns {
 public:
  /// `shared` is null unless there are several layouts.
  CheckRuns(const CheckOptions& given, Runner& recorder, SharedRuns* shared);

  /// The next five throw EarlyVerdict if the run fails.
  void record_reference();
  void record_actual() { record_actual_as(run_names::kActual); }
  void record_actual_as(const std::string& name);
  void add_noise();
  /// Two noise runs, whose values are moved by `units` in opposite directions.
  void add_probes(int units);
  [[nodiscard]] bool can_add_noise(int units) const;

  /// The next three record an additional run, which replaces neither side and may fail.
  Recording try_reference(const std::string& name, RecordSettings changed,
                          const std::function<bool(const std::filesystem::path&)>& is_enough = {});
  Recording try_reference_with(const std::string& name, RecordSettings changed, const nlohmann::json& other_replay);
  Recording try_actual(const std::string& name, const RecordSettings& changed);

  /// The actual side with dropout on, recorded at the first call. Empty if it fails.
  const std::vector<Run>& with_dropout();
  /// The settings for an additional run that needs only the first few steps.
  [[nodiscard]] RecordSettings first_steps() const;
  /// Throws EarlyVerdict if `recording` has failed.
  static void require_success(const Recording& recording, Side side);

  void replace_actual(std::vector<Run> runs);
  /// Replaces the reference with an uncompiled run and returns the compiled one. Empty if the uncompiled run fails.
  std::vector<Run> make_reference_eager();

  [[nodiscard]] std::filesystem::path reference_folder() const;
  /// Aligns and measures the runs anew, since they have gained whole tensors.
  void compare_again() { traces_.reset(); }
  TraceComparison& traces();
  const Comparison* comparison() { return traces().only(); }
  Judgement judge() { return traces().judge(judge_options); }
  /// Judges `others` in place of the actual runs. It returns no Judgement, whose pointers would not outlive the call.
  [[nodiscard]] report::Report judge_against_reference(const std::vector<Run>& others) const;
  [[nodiscard]] bool has_noise() const { return !noise_.empty(); }
  [[nodiscard]] std::vector<const Run*> noise_runs() const;
  [[nodiscard]] bool is_repeat() const { return check::is_repeat(reference, actual, judge_options); }
  [[nodiscard]] bool has_steps_for_waiting_ranks() const {
    return reference_waits_.were_seen() || actual_waits_.were_seen();
  }

  const CheckOptions& options;
  process::Workspace& workspace;
  Runner& runner;
  RecordSettings settings;
  JudgeOptions judge_options;
  std::optional<KeptReference> kept_reference;     ///< If set, no run of the reference can be made.
  std::map<Side, std::vector<std::string>> whole;  ///< RecordSettings::whole for the recordings that are compared.
  int fetches = 0;
  std::set<std::string> tried_to_fetch;              ///< Hashes.
  std::optional<Recording> synchronous_repeat;       ///< Of the actual run, if a fetch has made one.
  nlohmann::json replay = nlohmann::json::object();  ///< What the reference takes from the ranks.
  /// As `replay`, for Takes::kFirstRankRepeated and Takes::kFirstRankAlone.
  nlohmann::json first_rank_repeated;
  nlohmann::json first_rank_alone;
  std::vector<std::string> neutralised;
  std::vector<std::string> notes;
  std::vector<report::Finding> warnings;
  std::vector<report::Unchecked> unchecked;
  std::string reference_last_line;
  std::string actual_last_line;
  std::vector<Run> reference;
  std::vector<Run> actual;
  std::vector<Run> scout;  ///< The reference over more steps and without tensors, if that was needed.
  CollectiveEvidence reference_collectives;
  CollectiveEvidence actual_collectives;
  bool reference_has_one_device = false;  ///< RecordSettings::one_device for every run of the reference.
  bool has_no_more_calls = false;         ///< The reference was seen to end after its recorded steps.

 private:
  Recording run_reference(const std::string& name, RecordSettings changed, const nlohmann::json& taken,
                          const std::function<bool(const std::filesystem::path&)>& is_enough);
  std::filesystem::path write_replay(const std::string& name, const nlohmann::json& content);

  void add_noise(const std::string& name, int seed, int units);
  [[nodiscard]] RecordSettings settings_of(Side side) const;

  SharedRuns* shared_;
  std::string reference_settings_;  // Those of the current reference, as text.
  std::string reference_name_ = run_names::kReference;
  std::filesystem::path replay_file_;
  WaitingRanks reference_waits_;
  WaitingRanks actual_waits_;
  std::vector<std::pair<std::vector<Run>, int>> noise_;  // With the units of each.
  std::optional<std::vector<Run>> with_dropout_;
  std::optional<TraceComparison> traces_;
};

/// The steps that the last group of ranks took.
inline int steps_taken(const std::vector<Run>& runs) {
  return runs.empty() ? 0 : count_steps(runs.back().ranks.front()).steps;
}

inline bool begins_in_init(const report::Report& report) {
  return is_mismatch(report) && report.findings.front().phase == Phase::kInit;
}

}  // namespace rankwise::check
