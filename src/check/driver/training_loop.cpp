#include <fstream>
#include <sstream>

#include "check/driver/stages.hpp"
#include "check/judge/reported_numbers.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

void add_recomputation_fault(CheckRuns& runs, report::Report& report) {
  const Run& run = runs.actual.back();
  RuleResults results;
  check_recomputation(run, results);
  if (results.faults.empty() && !is_mismatch(report) && run.fact(facts::kRecomputes) && run.fact(facts::kDropout)) {
    std::ranges::for_each(runs.with_dropout(), [&](const Run& kept) { check_recomputation(kept, results); });
    if (!results.faults.empty()) {
      results.faults.front().details.push_back({"dropout", "this shows only while it is on"});
    }
  }
  const auto place_of = [](const report::Finding& finding) { return std::pair(finding.step, finding.phase); };
  if (!results.faults.empty() &&
      (!is_mismatch(report) || place_of(results.faults[0]) <= place_of(report.findings[0]))) {
    report.verdict = Verdict::kMismatch;
    report.reason.clear();
    report.findings = {results.faults.front()};
  }
}

// A few steps seldom reach a second epoch. So if a sampler has not been told its first, a run whose epochs are one
// batch long shows whether it is told the next.
void check_second_epoch(CheckRuns& runs, RuleResults& results) {
  const Run& run = runs.actual.back();
  const std::optional<std::string> site = run.fact(facts::kFixedShuffle);
  const auto has_second_epoch = [&](const Run& some) {
    return std::ranges::any_of(some.ranks.front().batches, [&](auto& batch) { return batch.id == *site + "#1/0"; });
  };
  if (!site || run.fact(facts::kSetsEpoch) || !run.ranks.front().stopped || has_second_epoch(run)) {
    return;
  }
  RecordSettings settings = runs.first_steps();
  settings.short_epochs = settings.scouting = settings.feeds_rules = true;
  settings.steps = 2;
  const Recording recording = runs.try_actual("actual-short-epochs", settings);
  if (recording.runs.size() == 1 && !recording.runs[0].fact(facts::kSetsEpoch)) {
    RuleResults found;
    check_epoch_order(recording.runs[0], found);
    for (report::Finding& warning : found.warnings) {
      warning.step.reset();
      results.warnings.push_back(std::move(warning));
    }
  }
}

std::string output_of(const std::filesystem::path& trace) {
  std::ostringstream text;
  std::error_code missing;
  for (const auto& log : std::filesystem::directory_iterator(trace / "logs", missing)) {
    text << std::ifstream(log.path()).rdbuf() << '\n';
    text.clear();
  }
  return text.str();
}

void warn_of_numbers(CheckRuns& runs, report::Report& report) {
  const Comparison* comparison = runs.comparison();
  if (comparison == nullptr || comparison->reference->world > 1 || comparison->reference->ranks[0].numbers.empty()) {
    return;
  }
  const PrintedText printed{output_of(runs.reference_folder()), output_of(runs.workspace.path() / run_names::kActual)};
  std::vector<report::Finding> warnings = find_wrong_numbers(*comparison, runs.noise_runs(), printed);
  while (!warnings.empty() && runs.has_noise() && runs.can_add_noise(1)) {
    runs.add_noise();
    warnings = find_wrong_numbers(*comparison, runs.noise_runs(), printed);
  }
  // A number may be a time.
  if (!warnings.empty() && !runs.has_noise()) {
    const Recording again = runs.try_reference("reference-again", runs.settings);
    warnings = again.runs.size() == 1 ? find_wrong_numbers(*comparison, {again.runs.data()}, printed)
                                      : std::vector<report::Finding>{};
  }
  if (!warnings.empty()) {
    std::vector<std::string> lines;
    std::ranges::transform(warnings, std::back_inserter(lines), &report::Finding::source);
    report::name_the_others(lines, warnings.front());
    report.warnings.push_back(std::move(warnings.front()));
  }
}

}  // namespace

void check_training_loop(CheckRuns& runs, report::Report& report) {
  if (runs.actual.empty()) {
    return;
  }
  add_recomputation_fault(runs, report);
  if (!is_pass(report)) {
    return;
  }
  const bool has_reference = report.basis != report::Basis::kRules;
  const Run& run = runs.reference.empty() ? runs.actual.back() : runs.reference.back();
  const Run& longest = runs.scout.empty() ? run : runs.scout.back();
  RuleResults results;
  check_cleared(runs.actual.back(), results);
  check_weights_move(longest, run, results);
  check_copies_move(longest, run, results);
  check_epoch_order(runs.actual.back(), results);
  check_second_epoch(runs, results);
  std::ranges::copy(results.warnings, std::back_inserter(report.warnings));
  std::ranges::copy(results.unchecked, std::back_inserter(report.unchecked));
  if (has_reference && !runs.is_repeat()) {
    warn_of_numbers(runs, report);
  } else if (!has_reference && runs.actual.size() == 1) {
    warn_of_unequal_state(runs, report);
  }
}

}  // namespace rankwise::check
