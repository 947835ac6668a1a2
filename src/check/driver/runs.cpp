#include "check/driver/runs.hpp"

#include <fmt/format.h>

#include <fstream>

#include "base/threads.hpp"
#include "check/driver/launcher_command.hpp"
#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

constexpr const char* kEagerReference = "reference-eager";

int cores_for(int ranks) { return std::max(1, static_cast<int>(base::usable_processors()) / std::max(1, ranks)); }

int ranks_of(const Subject& subject) {
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(subject.command);
  return launcher ? launcher->ranks() : subject.ranks;
}

// Ranks that each take the norm of the whole gradient round as the reference does, however badly that is.
double norm_error_between(const std::vector<Run>& reference, const std::vector<Run>& actual) {
  const double theirs = std::stod(fact_of(reference, "norm_error").value_or("0"));
  double largest = 0;
  for (const Run& run : actual) {
    for (const RankLog& log : run.ranks) {
      const auto mine = log.facts.find("norm_error");
      largest = std::max(largest, std::abs((mine == log.facts.end() ? 0 : std::stod(mine->second)) - theirs));
    }
  }
  return largest;
}

}  // namespace

CheckRuns::CheckRuns(const CheckOptions& given, process::Workspace& folder, const Progress& progress)
    : options(given),
      workspace(folder),
      runner(folder, given.python, given.actual.command, given.hang_seconds, progress),
      settings(given.recording),
      progress_(progress) {
  settings.threads = cores_for(std::max(ranks_of(options.actual), ranks_of(options.reference)));
  settings.neighbours = {workspace.path() / "reference", workspace.path() / "actual"};
  standard.exact = options.exact;
  standard.same_program = !options.has_own_reference || options.actual.command == options.reference.command;
}

void CheckRuns::require_success(const Recording& recording, const char* side) const {
  if (!recording.failure) {
    return;
  }
  if (recording.excuse) {
    throw Decided{report::Report{.verdict = report::Verdict::kInconclusive, .reason = *recording.excuse}};
  }
  report::Finding failure = *recording.failure;
  failure.run = side;
  if (failure.run == "reference" && replay.contains("batches")) {
    throw Decided{report::Report{
        .verdict = report::Verdict::kInconclusive,
        .reason = fmt::format("each rank reads batches of its own, and the program fails when given them "
                              "joined ({}); take the batch size from the batch, or divide it by the world size",
                              failure.summary)}};
  }
  if (failure.cause == report::Cause::kHang && !failure.ranks.empty() && recording.stopped_early.empty()) {
    failure.details.push_back({"advice", "if it was only slow, raise --hang-timeout"});
  }
  throw Decided{report::Report{.verdict = report::Verdict::kFailed, .findings = {failure}}};
}

Recording CheckRuns::try_reference(const std::string& name, RecordSettings changed,
                                   const std::function<bool(const std::filesystem::path&)>& is_enough) {
  changed.replay_file = replay_file_;
  changed.eager |= reference_name_ == kEagerReference;
  return reference_waits_.settle(runner.record(name, options.reference, std::move(changed), is_enough));
}

Recording CheckRuns::try_actual(const std::string& name, const RecordSettings& changed) {
  return actual_waits_.settle(runner.record(name, options.actual, changed));
}

void CheckRuns::record_reference() {
  pairing_.reset();
  if (!replay.empty()) {
    replay_file_ = workspace.claim("replay.json");
    if (!(std::ofstream(replay_file_) << replay.dump() << std::flush)) {
      base::throw_errno("cannot write " + replay_file_.string());
    }
  }
  Recording recording = try_reference(reference_name_, settings);
  if (reference_waits_.are_new(recording)) {
    settings.steps += tuning::kStepsAfterWait;
    recording = try_reference(reference_name_, settings);
  }
  require_success(recording, "reference");
  reference = std::move(recording.runs);
  reference_calls = std::move(recording.watched);
}

void CheckRuns::record_actual() {
  pairing_.reset();
  Recording recording = try_actual("actual", settings);
  if (actual_waits_.are_new(recording)) {
    settings.steps += tuning::kStepsAfterWait;
    record_reference();
    recording = try_actual("actual", settings);
  }
  require_success(recording, "actual");
  actual = std::move(recording.runs);
  actual_calls = std::move(recording.watched);
}

std::vector<Run> CheckRuns::uncompile_reference() {
  RecordSettings eager = settings;
  eager.eager = true;
  Recording recording = try_reference(kEagerReference, eager);
  if (recording.failure) {
    return {};
  }
  pairing_.reset();
  reference_name_ = kEagerReference;
  return std::exchange(reference, std::move(recording.runs));
}

void CheckRuns::add_noise(const std::string& name, int seed, int units) {
  RecordSettings noisy = settings;
  noisy.noise_seed = seed;
  noisy.noise_units = units;
  noisy.norm_error = norm_error_between(reference, actual);
  noisy.baseline = workspace.path() / reference_name_;
  noisy.threads = cores_for(reference.front().world);
  Recording recording = try_reference(name, noisy);
  if (recording.failure) {
    throw Decided{
        report::Report{.verdict = report::Verdict::kInconclusive,
                       .reason = fmt::format("the runs differ, and the program fails when its numbers are moved by a "
                                             "rounding unit, so rounding cannot be measured ({}); remove exact "
                                             "comparisons from it, or use --exact",
                                             recording.failure->summary)}};
  }
  pairing().add_noise(recording.runs, std::abs(units));
  noise_.emplace_back(std::move(recording.runs), std::abs(units));
}

Pairing& CheckRuns::pairing() {
  progress_("comparing");
  return pairing_ ? *pairing_ : pairing_.emplace(reference, actual);
}

report::Report CheckRuns::judge_instead(const std::vector<Run>& others) const {
  Pairing other(reference, others);
  for (const auto& [runs, units] : noise_) {
    other.add_noise(runs, units);
  }
  return other.judge(standard).report;
}

}  // namespace rankwise::check
