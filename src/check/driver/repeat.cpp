#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

bool agree(const std::vector<Run>& first, const std::vector<Run>& second) {
  return !is_mismatch(TraceComparison(first, second).judge({}).report);
}

// Whether `again` has the same values as `actual` in the tensor of the first finding, within its limit.
bool repeats(const Judgement& judgement, const std::vector<Run>& actual, const std::vector<Run>& again) {
  if (judgement.first() == nullptr || again.size() != actual.size()) {
    return agree(actual, again);
  }
  for (const Shard& shard : judgement.first()->shards) {
    for (const RecordedTensor& term : shard.value.terms) {
      const auto repeated = term.find_in(again[term.run - actual.data()], term.log->rank);
      if (!repeated) {
        return false;
      }
      const std::optional<tensor::Distance> error = distance_between(*repeated, term);
      if (error && (error->non_finite > 0 || std::sqrt(error->error2) > judgement.origins.front().limit.whole)) {
        return false;
      }
    }
  }
  return true;
}

void blame_unrepeatable_reference(report::Report& report) {
  replace_cause(report, Cause::kNondeterminism, "differs from run to run of the same program");
  report.findings.front().run = name_of(Side::kReference);
}

// Waiting for every collective as soon as it starts changes nothing, unless the program has a race.
void repeat_synchronously(CheckRuns& runs, Judgement& judgement) {
  report::Report& report = judgement.report;
  RecordSettings synchronous = runs.settings;
  synchronous.synchronous = true;
  const Recording first = runs.synchronous_repeat ? *runs.synchronous_repeat : runs.try_actual("again", synchronous);
  if (first.failure) {
    report.notes.push_back("a repeat of the run failed: " + first.failure->summary);
    return;
  }
  if (repeats(judgement, runs.actual, first.runs)) {
    // If the reference is a third run of the same program, it is the one that differs.
    if (runs.is_repeat() && fact_of(runs.reference, facts::kCompiled) == fact_of(runs.actual, facts::kCompiled)) {
      blame_unrepeatable_reference(report);
    }
    return;
  }
  const Recording second =
      fact_of(first.runs, facts::kAsynchronous) ? runs.try_actual("again-2", synchronous) : Recording{};
  if (!second.runs.empty() && agree(first.runs, second.runs)) {
    replace_cause(report, Cause::kRace,
                  "it changes when every collective is waited for at once: a buffer is used before wait()");
  } else {
    replace_cause(report, Cause::kNondeterminism,
                  "differs from run to run, even when every collective is waited for at once");
  }
}

void repeat_eagerly(CheckRuns& runs, report::Report& report) {
  const report::Finding& first = report.findings.front();
  if (first.cause == Cause::kRace || first.cause == Cause::kNondeterminism || first.phase <= Phase::kInput ||
      !fact_of(runs.actual, facts::kCompiled) || fact_of(runs.reference, facts::kCompiled)) {
    return;
  }
  RecordSettings eager = runs.settings;
  eager.eager = true;
  if (const Recording recording = runs.try_actual("actual-eager", eager);
      !recording.failure && is_pass(runs.judge_against_reference(recording.runs))) {
    blame_compiler(report, Side::kActual);
    name_compiler_stage(runs, report.findings.front());
  }
}

}  // namespace

void check_reference_repeats(CheckRuns& runs, Decision& decision) {
  const Judgement& judgement = decision.judgement;
  if (!runs.has_noise() || is_mismatch(judgement.report)) {
    return;
  }
  const double suspect = tuning::kSuspectSensitivity * tensor::unit_roundoff(precision_of(runs.reference.front()));
  if (judgement.report.verdict != Verdict::kInconclusive && judgement.typical_sensitivity.value_or(0) <= suspect) {
    return;
  }
  const Recording again = runs.try_reference("reference-again", runs.settings);
  if (report::Report report = TraceComparison(runs.reference, again.runs).judge({}).report; is_mismatch(report)) {
    blame_unrepeatable_reference(report);
    // The measured noise cannot be the limit here, since it includes whatever differs from run to run.
    // Kernels that add in no fixed order are mostly those of the backward pass.
    const report::Finding& first = report.findings.front();
    const bool follows_backward = first.step > 0 || first.phase >= Phase::kBackward;
    if (is_pass(judgement.report) && follows_backward && first.error.value_or(1) <= tuning::kMagnifiedReordering) {
      report.findings.front().details.push_back(
          {"effect", "the check is less sensitive; kernels that add in no fixed order do this"});
      runs.warnings.push_back(report.findings.front());
      return;
    }
    decision.settle(std::move(report));
  }
}

void repeat_mismatch(CheckRuns& runs, Decision& decision) {
  if (is_mismatch(decision.judgement.report) && !is_caused_by_collectives(runs, decision.judgement)) {
    repeat_synchronously(runs, decision.judgement);
    repeat_eagerly(runs, decision.judgement.report);
  }
}

}  // namespace rankwise::check
