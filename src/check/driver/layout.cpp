// The check of one layout: its stages in order, and what they add to the report.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/describe_count.hpp"
#include "check/driver/launcher_command.hpp"
#include "check/driver/stages.hpp"
#include "check/judge/unequal_reference.hpp"
#include "check/trace/facts.hpp"
#include "process/program.hpp"
#include "report/describe.hpp"

namespace rankwise::check {
namespace {

// The time of the first model call. Earlier collectives, such as a broadcast of weights, are no work on a step.
double start_of_work(const Run& run) {
  const std::vector<TensorEvent>& tensors = run.ranks.front().tensors;
  const auto output = std::ranges::find(tensors, Role::kOutput, &TensorEvent::role);
  return output == tensors.end() ? 0 : output->time;
}

// Ranks that all do the whole job agree with the reference whether or not they would work together.
void warn_of_independent_ranks(CheckRuns& runs, report::Report& report) {
  const Comparison* comparison = report.basis == report::Basis::kRules ? nullptr : runs.comparison();
  if (comparison == nullptr || !is_pass(report) || !comparison->splits_nothing()) {
    return;
  }
  const Run& actual = *comparison->actual;
  const bool is_python = actual.fact(facts::kSeed).has_value();  // Collectives are watched in Python programs only.
  if (!is_python || runs.actual_collectives.last_exchange >= start_of_work(actual)) {
    report.unchecked.push_back({"the division of work",
                                "every rank has all the weights and the same samples, so a missing reduction "
                                "would not show"});
    if (actual.fact(facts::kDataParallel) && may_draw_data(actual) && !runs.is_repeat()) {
      report.warnings.push_back(
          {.cause = Cause::kSameDraws,
           .summary = "every data-parallel rank draws the same batches, so all but one work in vain",
           .details = {{"advice", "once the model is built, give each rank, and any environment, a seed of its own"}}});
    }
    return;
  }
  report::Finding warning{.cause = Cause::kIndependent,
                          .summary = fmt::format("the ranks send each other no tensors, and {}",
                                                 std::ssize(actual.ranks) < actual.world
                                                     ? "some of them call no model"
                                                     : "each does all that one process does, on the same samples"),
                          .details = {{"advice",
                                       "give each rank its own samples, and reduce the gradients, as "
                                       "DistributedSampler and DistributedDataParallel do"}}};
  warning.ranks.resize(actual.world);
  std::iota(warning.ranks.begin(), warning.ranks.end(), 0);
  report.warnings.push_back(std::move(warning));
}

void note_compared_files(CheckRuns& runs, report::Report& report) {
  const bool has_compared = runs.settings.to_end && is_pass(report) && report.basis != report::Basis::kRules;
  const Comparison* comparison = has_compared ? runs.comparison() : nullptr;
  if (comparison == nullptr) {
    return;
  }
  std::set<std::string> files;
  for (const TensorPair& pair : comparison->state) {
    if (pair.phase == Phase::kSave) {
      files.insert(owner_of_state(*pair.reference.terms.front().event));
    }
  }
  report.notes.push_back(files.empty()
                             ? "no saved file was compared"
                             : fmt::format("{} compared, such as {}",
                                           base::describe_count(std::ssize(files), "saved file"), *files.begin()));
}

void add_unrecorded_parts(const CheckRuns& runs, report::Report& report) {
  if (!runs.settings.exclude.empty()) {
    report.unchecked.push_back({fmt::format("{}", fmt::join(runs.settings.exclude, ", ")), "left out by --exclude"});
  }
  if (const auto& patterns = runs.settings.include; !patterns.empty()) {
    report.unchecked.push_back({fmt::format("all but {}", fmt::join(patterns, ", ")), "left out by --include"});
  }
  if (const auto graphs = fact_of(runs.actual, facts::kGraphs)) {
    report.unchecked.push_back(
        {fmt::format("the {} inside CUDA graphs", *graphs),
         "nothing is read while a graph is captured or replayed; switch graphs off to see them"});
  }
  std::ranges::copy(runs.unchecked, std::back_inserter(report.unchecked));
  std::ranges::copy(runs.notes, std::back_inserter(report.notes));
}

void add_unchecked_parts(const CheckRuns& runs, report::Report& report) {
  const bool was_stopped = !runs.actual.empty() && runs.actual.back().ranks.front().stopped;
  if (was_stopped && runs.options.actual.ranks == 0 && runs.actual.back().world > 1 &&
      !LauncherCommand::read(runs.options.actual.command)) {
    report.notes.emplace_back(
        "the program was ended with this group of ranks; any that it starts later went unchecked");
  }
  if (was_stopped && runs.settings.never_trains) {
    constexpr const char* kWhy = "the program does not train, and was stopped after {}; --steps compares more";
    report.unchecked.push_back({"later model calls", fmt::format(kWhy, runs.settings.steps)});
  }
  if (was_stopped && !runs.settings.never_trains && !runs.has_no_more_calls && is_pass(report)) {
    report.unchecked.push_back({"the rest of the program", "it was stopped after these steps; --steps compares more"});
  }
  if (runs.judge_options.ignores_unclipped) {
    report.unchecked.push_back({"gradients before clipping",
                                "the program's clipping also rescales them; they agreed in a step with no clipping"});
  }
  add_unrecorded_parts(runs, report);
  if (const int steps = steps_taken(runs.reference); steps > runs.options.recording.steps) {
    report.notes.push_back(fmt::format(
        "{} steps were taken, because the first {} left {}", steps, runs.options.recording.steps,
        runs.has_steps_for_waiting_ranks() ? "a rank waiting" : "an optimizer, a gradient or a weight unused"));
  }
}

// A run with a fault in its collectives never passes. A fault in both runs is reported once, for the actual run.
void add_collective_faults(const CheckRuns& runs, Judgement& judgement) {
  report::Report& report = judgement.report;
  std::ranges::copy(runs.actual_collectives.notes, std::back_inserter(report.notes));
  const Side side = runs.actual_collectives.fault ? Side::kActual : Side::kReference;
  const auto& found = side == Side::kActual ? runs.actual_collectives.fault : runs.reference_collectives.fault;
  if (!found) {
    return;
  }
  report::Finding fault = found->finding;
  fault.run = name_of(side);
  if (!is_mismatch(report)) {
    report.verdict = Verdict::kFailed;
    report.reason.clear();
    report.findings = {fault};
  } else if (report::Finding& first = report.findings.front();
             side == Side::kActual && (is_caused_by_collectives(runs, judgement) || first.cause == fault.cause)) {
    remove_advice(first);
    first.details.insert(first.details.end(), fault.details.begin(), fault.details.end());
    first.cause = fault.cause;
    first.summary = fault.summary;
    first.links = fault.links;
    first.ranks = fault.ranks;
  } else {
    report.findings.push_back(fault);
  }
}

void add_replaced_devices(const CheckRuns& runs, report::Report& report) {
  if (const auto device = fact_of(runs.actual, facts::kDevice)) {
    const auto backend = fact_of(runs.actual, facts::kBackend);
    report.unchecked.insert(
        report.unchecked.begin(),
        {fmt::format("the kernels and streams of {}{}", *device, backend ? ", and " + *backend : ""),
         fmt::format("the program ran on {} in their place", runs.settings.device)});
  }
  if (const auto shared = fact_of(runs.actual, facts::kSharedDevices)) {
    const auto replaced = fact_of(runs.actual, facts::kSharingBackend);
    report.unchecked.push_back({"the links between GPUs" + (replaced ? ", and the backend " + *replaced : ""),
                                fmt::format("the ranks shared {}, so {}", *shared,
                                            replaced ? "the rankwise backend joined them through the host's memory"
                                                     : "NCCL joined them as if they were on several hosts")});
  }
  if (const auto device = runs.judge_options.same_device ? std::nullopt : fact_of(runs.reference, facts::kDevice)) {
    report.notes.push_back(
        fmt::format("the reference ran on {} in place of {}", runs.options.reference_device, *device));
  }
}

report::Report run_stages(CheckRuns& runs) {
  const std::optional<std::string> why_no_reference = record_comparable_runs(runs);
  if (std::optional<report::Report> race = find_stream_race(runs)) {
    return *std::move(race);
  }
  Judgement judgement = why_no_reference ? Judgement{.report = judge_by_rules(runs, *why_no_reference)} : decide(runs);
  zoom_in(runs, judgement);
  check_training_loop(runs, judgement.report);
  add_collective_faults(runs, judgement);
  report::Report& report = judgement.report;
  add_basis(runs.reference, runs.actual, runs.judge_options, report);
  warn_of_independent_ranks(runs, report);
  add_data_warnings(runs, report);
  std::ranges::copy(runs.warnings, std::back_inserter(report.warnings));
  if (fact_of(runs.actual, facts::kDeviceSeed)) {
    std::erase_if(report.warnings, [](const report::Finding& warning) { return warning.cause == Cause::kSameDraws; });
  }
  add_advice(runs, report);
  add_unchecked_parts(runs, report);
  note_compared_files(runs, report);
  const bool has_reference = report.basis != report::Basis::kRules;
  add_neutralised(has_reference ? runs.reference : runs.actual, runs.actual, report);
  std::ranges::copy_if(runs.neutralised, std::back_inserter(report.neutralised),
                       [&](const std::string& text) { return has_reference || text.find("reference") == text.npos; });
  look_past_weighting(runs, judgement, report);
  return report;
}

report::Report run_resume_stages(CheckRuns& runs) {
  Judgement judgement{.report = check_resuming(runs)};
  if (is_pass(judgement.report)) {
    add_collective_faults(runs, judgement);
  }
  add_unrecorded_parts(runs, judgement.report);
  return std::move(judgement.report);
}

report::Report check_once(const CheckOptions& options, Runner& runner, SharedRuns* shared) {
  CheckRuns runs(options, runner, shared);
  report::Report report;
  try {
    const std::optional<std::string> reason = runner.refusal_reason();
    report = reason ? inconclusive(*reason) : (options.resumes ? run_resume_stages(runs) : run_stages(runs));
  } catch (EarlyVerdict& early) {
    report = std::move(early.report);
  }
  advise_on_early_end(runs, report);
  add_replaced_devices(runs, report);
  for (const std::vector<Run>* side : {&runs.actual, &runs.reference}) {
    if (const auto assertion = fact_of(*side, facts::kFailedAssertion)) {
      report.notes.push_back(
          fmt::format("{} on after a failed assertion, at {}",
                      side == &runs.actual ? "the ranks were made to go" : "the reference was made to go", *assertion));
      break;
    }
  }
  std::ranges::copy(runner.notes(), std::back_inserter(report.notes));
  report.out = runs.workspace.is_kept() ? options.out.string() : "";
  report.logs_removed = !runs.workspace.is_kept();
  return report;
}

}  // namespace

bool is_caused_by_collectives(const CheckRuns& runs, const Judgement& judgement) {
  const std::optional<failure::CallFault>& fault = runs.actual_collectives.fault;
  if (!fault || fault->finding.cause == Cause::kRace || !is_mismatch(judgement.report)) {
    return false;
  }
  const auto is_later = [&](const RecordedTensor& term) { return term.event->time >= fault->time; };
  const auto has_later_term = [&](const Shard& shard) { return std::ranges::any_of(shard.value.terms, is_later); };
  return judgement.first() == nullptr || std::ranges::any_of(judgement.first()->shards, has_later_term);
}

report::Report check_layout(const CheckOptions& options, Runner& runner, SharedRuns* shared) {
  runner.has_seen_failed_assertion = false;
  report::Report report = check_once(options, runner, shared);
  if (!runner.has_seen_failed_assertion ||
      (report.verdict != Verdict::kFailed && report.verdict != Verdict::kInconclusive)) {
    return report;
  }
  CheckOptions lenient = options;
  lenient.recording.ignores_assertions = true;
  report::Report compared = check_once(lenient, runner, shared);
  // If the check was inconclusive, only the noise had made the assertion fail.
  if (is_mismatch(compared) || (report.verdict == Verdict::kInconclusive && compared.verdict != Verdict::kFailed)) {
    return compared;
  }
  if (is_pass(compared) && compared.basis != report::Basis::kRules && !report.findings.empty()) {
    report.compared = compared.compared;
    report.sensitivity = compared.sensitivity;
    report.findings.front().details.push_back(
        {"compared", fmt::format("with failed assertions ignored, {}. So the assertion asks for more than rounding "
                                 "allows, or is about something that is not recorded",
                                 report::headline(compared))});
  }
  return report;
}

}  // namespace rankwise::check
