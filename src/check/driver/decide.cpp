#include "check/driver/decide.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "check/driver/repeat.hpp"
#include "check/driver/unseen_clipping.hpp"
#include "check/judge/findings.hpp"
#include "check/judge/tuning.hpp"

namespace rankwise::check {
namespace {

bool needs_noise(const CheckRuns& runs, const Judgement& judgement) {
  const report::Report& report = judgement.report;
  const report::Finding* first = is_mismatch(report) ? &report.findings.front() : nullptr;
  const bool is_wrong_at_start = first != nullptr && ((judgement.first != nullptr && judgement.first->is_start()) ||
                                                      (first->phase == report::Phase::kInput && first->step == 0));
  return !runs.options.exact && report.verdict != report::Verdict::kIdentical && report.compared > 0 &&
         !is_wrong_at_start;
}

bool may_be_a_flip(const Judgement& judgement) {
  if (!is_mismatch(judgement.report) || judgement.first == nullptr) {
    return false;
  }
  const report::Finding& first = judgement.report.findings.front();
  return first.cause == report::Cause::kValues || first.cause == report::Cause::kShard ||
         tensor::numel_of(judgement.first->expected.shape) <= tuning::kFewElements ||
         first.error.value_or(0) < tuning::kSlightError;
}

// Ranks may fold their division by N into the clipping factor. Then the gradients also agree when nothing is clipped.
bool agree_without_clipping(CheckRuns& runs, const Judgement& judgement) {
  RecordSettings unclipped = runs.settings;
  unclipped.unclipped_round = judgement.first->round;
  unclipped.steps = judgement.first->step + 1;
  const Recording reference = runs.try_reference("reference-unclipped", unclipped);
  const Recording actual = runs.try_actual("actual-unclipped", unclipped);
  std::map<std::string, double> limits;
  for (const report::TensorRow& row : judgement.report.tensors) {
    if (row.phase == report::Phase::kBackward && row.step == judgement.first->step) {
      limits[row.name] = std::max(limits[row.name], row.limit);
    }
  }
  const Pairing pairing(reference.runs, actual.runs);
  bool has_gradients = false;
  for (const Target& target : pairing.only() == nullptr ? std::vector<Target>{} : pairing.only()->targets) {
    if (target.phase == report::Phase::kBackward && target.round == unclipped.unclipped_round && !target.unclipped) {
      has_gradients = true;
      if (target.total.non_finite + target.total.expected_non_finite > 0 ||
          relative(std::sqrt(target.total.error2), target) > limits[display_name(target)]) {
        return false;
      }
    }
  }
  return has_gradients;
}

Judgement judge_with_clipping_confirmed(CheckRuns& runs, bool& has_asked) {
  Judgement judgement = runs.judge();
  if (judgement.is_hidden_by_clipping && !runs.options.exact && !std::exchange(has_asked, true) &&
      !fact_of(runs.actual, "clamped") && agree_without_clipping(runs, judgement)) {
    runs.standard.ignores_unclipped = true;
    return runs.judge();
  }
  return judgement;
}

Judgement judge_with_noise(CheckRuns& runs) {
  for (int seed = 1; seed <= tuning::kNoiseRuns; ++seed) {
    runs.add_noise(fmt::format("noise-{}", seed), seed, 1);
  }
  bool has_asked = false;
  Judgement judgement = judge_with_clipping_confirmed(runs, has_asked);
  // A ReLU or a router on its edge flips in one of two runs that are pushed opposite ways.
  const int units = probing_units(precision_of(runs.reference.front()));
  for (int pair = 1; pair <= tuning::kProbingPairs && may_be_a_flip(judgement); ++pair) {
    runs.add_noise(fmt::format("probe-{}a", pair), tuning::kNoiseRuns + 1 + pair, units);
    runs.add_noise(fmt::format("probe-{}b", pair), tuning::kNoiseRuns + 1 + pair, -units);
    judgement = judge_with_clipping_confirmed(runs, has_asked);
  }
  return judgement;
}

// Noise runs cannot tell rounding from a reference that differs by itself.
std::optional<report::Report> unrepeatable_reference(CheckRuns& runs, const Judgement& judgement) {
  const double suspect = tuning::kSuspectSensitivity * tensor::unit_roundoff(precision_of(runs.reference.front()));
  if (judgement.report.verdict != report::Verdict::kInconclusive &&
      judgement.typical_sensitivity.value_or(0) <= suspect) {
    return std::nullopt;
  }
  const Recording again = runs.try_reference("reference-again", runs.settings);
  report::Report report = Pairing(runs.reference, again.runs).judge({}).report;
  if (!is_mismatch(report)) {
    return std::nullopt;
  }
  blame_unrepeatable_reference(report);
  return report;
}

void explain_mismatch(CheckRuns& runs, Judgement& judgement) {
  RecordSettings waiting = runs.settings;
  waiting.synchronous = true;
  const bool is_own_reference = is_repeat(runs.reference, runs.actual, runs.standard) &&
                                fact_of(runs.reference, "compiled") == fact_of(runs.actual, "compiled");
  ask_again(judgement, runs.actual, is_own_reference,
            [&](const std::string& name) { return runs.try_actual(name, waiting); });
  const report::Finding& first = judgement.report.findings.front();
  if (first.cause == report::Cause::kRace || first.cause == report::Cause::kNondeterminism ||
      first.phase <= report::Phase::kInput || !fact_of(runs.actual, "compiled") ||
      fact_of(runs.reference, "compiled")) {
    return;
  }
  RecordSettings eager = runs.settings;
  eager.eager = true;
  if (const Recording recording = runs.try_actual("actual-eager", eager);
      !recording.failure && report::exit_status(runs.judge_instead(recording.runs).verdict) == 0) {
    blame_compiler(judgement.report);
  }
}

}  // namespace

Judgement decide(CheckRuns& runs) {
  Judgement judgement = runs.judge();
  // Noise runs cannot be compiled, so beside a compiled reference they would take a compiler's error for rounding.
  const bool is_settled = judgement.report.verdict == report::Verdict::kIdentical
                              ? is_repeat(runs.reference, runs.actual, runs.standard) || runs.options.exact
                              : !needs_noise(runs, judgement);
  std::vector<Run> compiled;
  if (!is_settled && fact_of(runs.reference, "compiled")) {
    compiled = runs.uncompile_reference();
    judgement = runs.judge();
  }
  const bool judges_compiled = !compiled.empty() && !fact_of(runs.actual, "compiled");
  if (needs_noise(runs, judgement) || judges_compiled) {
    judgement = judge_with_noise(runs);
    if (auto report = is_mismatch(judgement.report) ? std::nullopt : unrepeatable_reference(runs, judgement)) {
      return {.report = std::move(*report)};
    }
  }
  if (judges_compiled && !is_mismatch(judgement.report)) {
    if (report::Report report = runs.judge_instead(compiled); is_mismatch(report)) {
      blame_compiler(report);
      report.findings.front().run = "reference";
      return {.report = std::move(report)};
    }
  }
  if (is_mismatch(judgement.report) && !explains(runs.actual_calls, judgement)) {
    explain_mismatch(runs, judgement);
  } else if (report::exit_status(judgement.report.verdict) == 0 && !runs.options.exact) {
    check_unseen_clipping(runs, judgement.report);
  }
  return judgement;
}

}  // namespace rankwise::check
