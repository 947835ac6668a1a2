#include <fmt/format.h>

#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

// Rounding cannot explain a difference in the initial weights or the first input.
bool needs_noise(const CheckRuns& runs, const Judgement& judgement) {
  const report::Report& report = judgement.report;
  const report::Finding* first = is_mismatch(report) ? &report.findings.front() : nullptr;
  const bool is_wrong_at_start =
      first != nullptr && ((judgement.first() != nullptr && judgement.first()->is_initial_weight()) ||
                           (first->phase == Phase::kInput && first->step == 0));
  return !runs.options.exact && report.verdict != Verdict::kIdentical && report.compared > 0 && !is_wrong_at_start &&
         !judgement.has_other_samples;
}

// Whether a ReLU or a router that rounding tips the other way could have caused the first finding.
bool may_be_borderline(const Judgement& judgement) {
  if (!is_mismatch(judgement.report) || judgement.first() == nullptr) {
    return false;
  }
  const report::Finding& first = judgement.report.findings.front();
  return first.cause == Cause::kValues || first.cause == Cause::kShard ||
         tensor::numel_of(judgement.first()->reference.shape) <= tuning::kFewElements ||
         first.error.value_or(0) < tuning::kSlightError;
}

bool may_change_with_noise(const Judgement& judgement) {
  return judgement.has_near_miss || may_be_borderline(judgement) || judgement.harmless_error ||
         !judgement.untested_buffers.empty() || judgement.report.verdict == Verdict::kInconclusive;
}

Judgement judge_with_clipping_confirmed(CheckRuns& runs, bool& has_tried_unclipped) {
  Judgement judgement = runs.judge();
  if (judgement.is_hidden_by_clipping && !runs.options.exact && !std::exchange(has_tried_unclipped, true) &&
      !fact_of(runs.actual, facts::kClamped) && agree_without_clipping(runs, judgement)) {
    runs.judge_options.ignores_unclipped = true;
    return runs.judge();
  }
  return judgement;
}

// Noise runs cannot be compiled, so against a compiled reference they would take a compiler's error for rounding.
void use_eager_reference(CheckRuns& runs, Decision& decision) {
  const bool is_settled = decision.judgement.report.verdict == Verdict::kIdentical
                              ? runs.is_repeat() || runs.options.exact
                              : !needs_noise(runs, decision.judgement);
  if (is_settled || !fact_of(runs.reference, facts::kCompiled)) {
    return;
  }
  std::vector<Run> compiled = runs.make_reference_eager();
  decision.judgement = runs.judge();
  if (!fact_of(runs.actual, facts::kCompiled)) {
    decision.compiled_reference = std::move(compiled);
  }
}

void restart_drifting_reference(CheckRuns& runs, Decision& decision) {
  const Judgement& judgement = decision.judgement;
  // A short check is worth the further runs only if it would have no verdict.
  const int steps_without = judgement.typical_sensitivity >= tuning::kMaxSensitivity ? 1 : tuning::kStepsWithoutRestart;
  if (runs.has_noise() && !is_mismatch(judgement.report) && judgement.why_no_reference.empty() &&
      judgement.typical_sensitivity > tuning::drifted_sensitivity(precision_of(runs.reference.front())) &&
      restart_each_step(runs, steps_without)) {
    decision.judgement = runs.judge();
    decision.has_tried_unclipped = false;
    measure_noise(runs, decision);
  }
}

void check_compiled_reference(CheckRuns& runs, Decision& decision) {
  if (decision.compiled_reference.empty() || is_mismatch(decision.judgement.report)) {
    return;
  }
  if (report::Report report = runs.judge_against_reference(decision.compiled_reference); is_mismatch(report)) {
    blame_compiler(report, Side::kReference);
    decision.settle(std::move(report));
  }
}

// A kept reference cannot be given the further noise runs that might acquit the ranks.
void note_lacking_noise(CheckRuns& runs, Decision& decision) {
  Judgement& judgement = decision.judgement;
  if (!runs.kept_reference || !is_mismatch(judgement.report) || !needs_noise(runs, judgement)) {
    return;
  }
  if (judgement.first() != nullptr && judgement.origins.front().ratio < tuning::kSpreadOfNoise &&
      std::ssize(runs.noise_runs()) < tuning::kNoiseRuns) {
    decision.settle(
        inconclusive(fmt::format("{} is a little over its limit, and the kept reference has "
                                 "too few noise runs to tell; check without --reference-trace",
                                 judgement.report.findings.front().name)));
  } else if (may_be_borderline(judgement) && runs.noise_runs().size() == runs.kept_reference->noise.size()) {
    runs.notes.emplace_back(
        "a ReLU or a router at its threshold can cause such a difference; a check without --reference-trace tests for "
        "that");
  }
}

}  // namespace

void measure_noise(CheckRuns& runs, Decision& decision) {
  if (!needs_noise(runs, decision.judgement) && decision.compiled_reference.empty()) {
    return;
  }
  while (runs.can_add_noise(1) && (!runs.has_noise() || may_change_with_noise(decision.judgement))) {
    runs.add_noise();
    decision.judgement = judge_with_clipping_confirmed(runs, decision.has_tried_unclipped);
  }
  // A borderline ReLU or router flips in one of two runs that are perturbed in opposite directions. Such a run moves
  // a smooth tensor half way to its limit, so it raises a limit only where a value jumps.
  const int units = static_cast<int>(tuning::margin(precision_of(runs.reference.front())) / 2);
  while (runs.can_add_noise(units) && may_be_borderline(decision.judgement)) {
    runs.add_probes(units);
    decision.judgement = judge_with_clipping_confirmed(runs, decision.has_tried_unclipped);
  }
}

Judgement decide(CheckRuns& runs) {
  Decision decision{.judgement = runs.judge()};
  for (const auto stage : {
           use_eager_reference,
           measure_noise,
           restart_drifting_reference,
           fetch_suspects,
           test_buffers,
           fetch_suspects,
           check_reference_repeats,
           check_compiled_reference,
           apply_rules,
           fetch_suspects,
           note_lacking_noise,
           repeat_mismatch,
           check_hidden_scale,
       }) {
    if (!decision.is_final) {
      stage(runs, decision);
    }
  }
  for (const Run& run : runs.actual) {
    for (const std::string& name : run.incomparable) {
      decision.judgement.report.unchecked.push_back({name, "a rule could not compare its sketches"});
    }
  }
  return std::move(decision.judgement);
}

}  // namespace rankwise::check
