#include "check/driver/diff.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/describe_count.hpp"
#include "base/error.hpp"
#include "check/driver/fetch_plan.hpp"
#include "check/driver/record.hpp"
#include "check/driver/trace_comparison.hpp"
#include "check/replay/plan.hpp"
#include "check/trace/facts.hpp"
#include "check/trace/writer.hpp"
#include "check/watch/history_diff.hpp"
#include "failure/evidence/evidence_folder.hpp"
#include "process/program.hpp"
#include "report/escape.hpp"
#include "tensor/checkpoint/contents.hpp"
#include "tensor/checkpoint/folders.hpp"
#include "tensor/checkpoint/format.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

// A rank whose log is missing would look like a rank that holds nothing, and be reported as a fault.
std::string missing_ranks(const fs::path& folder, const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    std::vector<int> missing;
    for (int rank = 0; rank < run.world; ++rank) {
      if (run.rank(rank) == nullptr) {
        missing.push_back(rank);
      }
    }
    if (!missing.empty()) {
      return fmt::format("{} has no log of {} of {}; copy every host's recording into one folder", folder.string(),
                         report::describe_ranks(missing), run.world);
    }
  }
  return "";
}

std::string truncated_log(const fs::path& folder, const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    if (const auto log = std::ranges::find(run.ranks, false, &RankLog::ended); log != run.ranks.end()) {
      return fmt::format("the log of rank {} in {} is cut off", log->rank, folder.string());
    }
  }
  return "";
}

// Noise runs are never compiled, so they agree with each other and not with a reference that was compiled wrongly.
std::optional<report::Report> compiler_error(const std::vector<Run>& reference,
                                             const std::vector<std::vector<Run>>& noise) {
  const auto has_only_distances = [](const Run& run) {
    return std::ranges::any_of(run.ranks.front().tensors, [](const TensorEvent& e) { return e.distance.has_value(); });
  };
  if (!fact_of(reference, facts::kCompiled) || noise.empty() ||
      std::ranges::any_of(noise.front(), has_only_distances)) {
    return std::nullopt;
  }
  TraceComparison traces(noise.front(), reference);
  std::for_each(noise.begin() + 1, noise.end(), [&](const std::vector<Run>& runs) { traces.add_noise(runs); });
  report::Report report = traces.judge({}).report;
  if (!is_mismatch(report)) {
    return std::nullopt;
  }
  blame_compiler(report, Side::kReference);
  report.basis = report::Basis::kReference;
  return report;
}

// `diff` cannot run the programs again, so it says how to record whole what their sketches leave open.
void advise_on_fetching(const Judgement& judgement, const std::array<fs::path, 2>& folders, report::Report& report) {
  constexpr size_t kMostKeys = 8;
  if (judgement.comparison == nullptr || is_pass(report)) {
    return;
  }
  const Comparison& comparison = *judgement.comparison;
  std::vector<RecordedTensor> tensors = plan_fetch(comparison, judgement, UINTMAX_MAX).decisive;
  std::ranges::copy(comparison.unaligned, std::back_inserter(tensors));
  for (const Run* run : {comparison.reference, comparison.actual}) {
    const fs::path& folder = folders[run == comparison.reference ? 0 : 1];
    const Manifest manifest = read_manifest(folder);
    std::vector<std::string> keys = keys_of(tensors, run);
    keys = keys.size() > kMostKeys ? keys_of(tensors, run, /*in_every_step=*/true) : keys;
    if (keys.empty()) {
      continue;
    }
    RecordSettings settings;
    adopt_conditions(manifest.conditions, settings);
    settings.steps = manifest.steps;
    settings.out = (folder / "").parent_path().string() + "-whole";
    settings.whole = keys.size() > kMostKeys ? std::vector<std::string>{"*"} : keys;
    const report::Detail detail{"fetch",
                                fmt::format("{} has only sketches; for the rest, run on its {}:\n{}", folder.string(),
                                            base::describe_count(run->world, "rank"),
                                            report::shell_command(record_command(settings, manifest.command)))};
    report.findings.empty() ? report.notes.push_back(detail.text) : report.findings.front().details.push_back(detail);
  }
}

report::Report diff_runs(const fs::path& expected, const fs::path& actual, const std::vector<fs::path>& noise,
                         bool exact) {
  for (const fs::path& folder : {expected, actual}) {
    if (read_manifest(folder).noise_seed != 0) {
      throw base::Error(folder.string() + " is a noise run; give it with --noise");
    }
  }
  const std::vector<Run> reference_runs = read_trace(expected);
  const std::vector<Run> actual_runs = read_trace(actual);
  for (const std::string& reason : {missing_ranks(expected, reference_runs), missing_ranks(actual, actual_runs)}) {
    if (!reason.empty()) {
      return inconclusive(reason);
    }
  }
  TraceComparison traces(reference_runs, actual_runs);
  std::vector<std::vector<Run>> noise_runs;
  for (const fs::path& folder : noise) {
    const std::vector<Run>& runs = noise_runs.emplace_back(read_trace(folder));
    require_noise_of(folder, runs, expected, reference_runs);
    traces.add_noise(runs);
  }
  if (auto report = exact ? std::nullopt : compiler_error(reference_runs, noise_runs)) {
    return *report;
  }
  JudgeOptions options{.exact = exact, .same_program = read_manifest(expected) == read_manifest(actual)};
  if (const Comparison* comparison = traces.only()) {
    const ReplayPlan join = plan_replay(*comparison, {});
    constexpr const char* kCannotReplay =
        "each rank reads batches of its own, so the runs saw other samples; use rankwise check, which joins them, or "
        "divide the batch size by the world size";
    options.join_failure = join.replay.contains(kReplayedBatches) ? kCannotReplay : join.failure;
  }
  const Judgement judgement = traces.judge(options);
  report::Report report = judgement.report;
  advise_on_fetching(judgement, {{expected, actual}}, report);
  for (const std::string& reason : {truncated_log(expected, reference_runs), truncated_log(actual, actual_runs)}) {
    if (!reason.empty() && !is_mismatch(report)) {
      report.verdict = Verdict::kInconclusive;
      report.reason = reason + "; the runs agree up to there";
    }
  }
  add_basis(reference_runs, actual_runs, options, report);
  add_neutralised(reference_runs, actual_runs, report);
  return report;
}

// Other programs put a manifest.json beside their checkpoints too.
bool is_recorded_run(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path / "manifest.json", ignored) && !tensor::main_file(path);
}

bool is_watched_job(const fs::path& path) { return is_recorded_run(path) && failure::is_evidence_folder(path); }

}  // namespace

void require_noise_of(const fs::path& folder, const std::vector<Run>& noise, const fs::path& expected,
                      const std::vector<Run>& reference) {
  if (read_manifest(folder).noise_seed == 0) {
    throw base::Error(folder.string() + " is no noise run; record the expected run again with --noise SEED");
  }
  // Only the initial weights and the first input are unperturbed. A run of another program would pass for huge noise.
  const auto starts_alike = [](const Run& first, const Run& second) {
    const RankLog* counterpart = second.rank(first.ranks.front().rank);
    return first.world == second.world && counterpart != nullptr &&
           std::ranges::all_of(first.ranks.front().tensors, [&](const TensorEvent& event) {
             const TensorEvent* other = counterpart->find(event.key);
             const bool is_start = (event.role == Role::kInitial && event.iteration == 0) ||
                                   (event.role == Role::kInput && event.call == 0);
             return !is_start || event.model < 0 ||
                    (other == nullptr ? !counterpart->ended : other->hash == event.hash);
           });
  };
  if (!std::ranges::equal(noise, reference, starts_alike)) {
    throw base::Error(fmt::format("{} is no noise run of {}: its ranks, initial weights or first input differ",
                                  folder.string(), expected.string()));
  }
}

std::string why_incomplete(const fs::path& folder, const std::vector<Run>& runs) {
  if (runs.empty()) {
    return folder.string() + " holds no log of a rank";
  }
  const std::string missing = missing_ranks(folder, runs);
  return missing.empty() ? truncated_log(folder, runs) : missing;
}

report::Report diff(const DiffOptions& options, const fs::path& python) {
  const auto& [expected, actual, noise, tolerances] = options;
  for (const auto& [name, value] : {std::pair("--rtol", tolerances.rtol), std::pair("--atol", tolerances.atol)}) {
    if (value && !(*value >= 0)) {
      throw base::Error(fmt::format("{} must be zero or more, got {}", name, *value));
    }
  }
  if (is_watched_job(expected) || is_watched_job(actual)) {
    if (!is_watched_job(expected) || !is_watched_job(actual) || !noise.empty() || tolerances.rtol || tolerances.atol) {
      throw base::Error("the evidence of a watched job can be compared only with another's, and only by its bits");
    }
    return diff_histories(expected, actual);
  }
  if (is_recorded_run(expected) || is_recorded_run(actual)) {
    for (const fs::path& path : {expected, actual}) {
      if (std::error_code ignored; fs::is_regular_file(path, ignored) || tensor::main_file(path)) {
        throw base::Error(path.string() +
                          " is not a recorded run, and the other is; give two runs, or two tensor files");
      }
    }
    if (tolerances.rtol || tolerances.atol) {
      throw base::Error(
          "--rtol and --atol are for tensor files; recorded runs are judged by their noise, given with --noise");
    }
    return diff_runs(expected, actual, noise, tolerances.exact);
  }
  if (!noise.empty()) {
    throw base::Error(
        fmt::format("--noise is for recorded runs, and {} is not a recorded run; tensor files take --rtol and --atol",
                    expected.string()));
  }
  return tensor::compare_paths(expected, actual, tolerances, process::python_command(python, "index", {}));
}

}  // namespace rankwise::check
