#include <fmt/format.h>

#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/replay/assembled_weights.hpp"
#include "check/replay/initial_weights.hpp"
#include "check/replay/plan.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

// A rank's gradient is larger than the whole batch's, so it overflows at a scale that the reference survives.
void lower_loss_scale(CheckRuns& runs) {
  double& cap = runs.settings.loss_scale;
  for (const auto& scale : {fact_of(runs.reference, facts::kOverflow), fact_of(runs.actual, facts::kOverflow)}) {
    if (scale) {
      const double safe = std::stod(*scale) / tuning::kLossScaleHeadroom;
      cap = cap == 0 ? safe : std::min(safe, cap);
    }
  }
  if (cap > 0) {
    runs.neutralised.push_back(fmt::format("the loss scale began at {}, so that neither run skips a step", cap));
    runs.record_reference();
    runs.record_actual();
  }
}

// Ranks may call a model with weights of their own, as for a summary, before a broadcast makes those equal.
void skip_early_calls(CheckRuns& runs) {
  const std::optional<std::string> calls = fact_of(runs.actual, facts::kEarlyCalls);
  if (!calls || runs.comparison() == nullptr) {
    return;
  }
  const report::Report report = runs.traces().judge({}).report;
  if (!begins_in_init(report) || std::ranges::count(report.findings, Cause::kReplicas, &report::Finding::cause) == 0) {
    return;
  }
  runs.settings.skipped_calls = std::stoi(*calls);
  runs.unchecked.push_back({*calls == "1" ? "the first model call" : fmt::format("the first {} model calls", *calls),
                            "the ranks' weights still differed then, and were overwritten before training"});
  runs.record_reference();
  runs.record_actual();
}

// Weights or data that differ because no seed was set are no fault, as long as the ranks' copies of a weight agree.
void share_seed(CheckRuns& runs) {
  const Comparison* comparison = runs.comparison();
  if (comparison == nullptr || !fact_of(runs.actual, facts::kUnseeded)) {
    return;
  }
  const Judgement judgement = runs.traces().judge({});
  const bool weights_differ = begins_in_init(judgement.report) && !runs.options.sync_init;
  const bool has_own_data = !comparison->sample_mismatches.empty();
  const bool slices_own_data = has_own_data && comparison->sample_mismatches[0].extra > 0 &&
                               comparison->sample_mismatches[0].extra <= comparison->sample_mismatches[0].missing &&
                               !plan_replay(*comparison, {}).replay.contains(kReplayedBatches);
  if ((!weights_differ && !slices_own_data) ||
      (weights_differ &&
       std::ranges::count(judgement.report.findings, Cause::kReplicas, &report::Finding::cause) > 0)) {
    return;
  }
  runs.settings.same_seed = true;
  runs.neutralised.emplace_back("every rank had the same seed until the model was first called");
  if (runs.reference.front().world != 1) {
    runs.record_reference();
  }
  runs.record_actual();
  // If the shared seed gave the ranks equal data, they would pass with no reduction at all.
  comparison = runs.comparison();
  if (has_own_data && comparison != nullptr && !comparison->batch_is_split &&
      fact_of(runs.actual, facts::kDataParallel) &&
      std::ranges::all_of(comparison->sample_mismatches, &SampleMismatch::is_only_duplication)) {
    runs.settings.same_seed = false;
    runs.neutralised.pop_back();
    runs.record_actual();
  }
}

// Random initial weights may depend on the layout, as when they are drawn after sharding.
void sync_initial_weights(CheckRuns& runs) {
  const Comparison* comparison = runs.comparison();
  const report::Report report = comparison == nullptr ? report::Report{} : runs.traces().judge({}).report;
  if (!begins_in_init(report) || report.findings.front().step != 0) {
    return;
  }
  const bool is_drawn =
      !runs.is_repeat() && !runs.options.exact && !runs.actual_collectives.fault && differ_by_draws_alone(*comparison);
  if (!is_drawn && !runs.options.sync_init) {
    return;
  }
  if (is_drawn && !runs.options.sync_init) {
    std::vector<report::Finding> warnings = warnings_on_drawn_weights(*comparison);
    if (comparison->actual->seeds_differ() && !fact_of(runs.actual, facts::kUnseeded) &&
        report.findings.front().cause == Cause::kShard && warnings.empty()) {
      report::Finding& warning = warnings.emplace_back(report.findings.front());
      warning.summary =
          "the ranks drew their initial weights from seeds of their own, so they depend on the world size";
      warning.details = {{"advice", "if that is not meant, use one seed until the model is built"}};
    }
    std::ranges::copy(warnings, std::back_inserter(runs.warnings));
  }
  runs.judge_options.guessed_layout = std::ranges::any_of(comparison->pairs, [](const TensorPair& pair) {
    return pair.phase == Phase::kInit && pair.alignment == Alignment::kGuessed;
  });
  if (runs.kept_reference) {
    throw EarlyVerdict{
        inconclusive("the random initial weights depend on the layout, and a kept reference cannot be given the "
                     "ranks'; keep the reference of a check of this layout")};
  }
  if (!record_ranks_whole(runs, Phase::kInit, "giving the reference the ranks' initial weights")) {
    throw EarlyVerdict{inconclusive(runs.notes.back())};
  }
  runs.replay[kReplayedWeights] = assemble_weights(*runs.comparison(), runs.workspace.claim("weights"));
  runs.neutralised.emplace_back(
      runs.options.sync_init
          ? "the reference began from the ranks' weights (--sync-init)"
          : "the random initial weights depend on the layout, so the reference began from the ranks'");
  runs.record_reference();
}

// Steps that were added because a weight moves slowly must not be restarted, so that a wrong update can add up.
void restart_long_check(CheckRuns& runs) {
  if (runs.options.has_own_steps) {
    restart_each_step(runs, tuning::kStepsWithoutRestart);
  }
}

}  // namespace

// Rounding grows from step to step, in the noise runs too, until any fault would pass. The reference's optimizer state
// follows from the same gradients as the ranks', and stays its own.
bool restart_each_step(CheckRuns& runs, int steps_without) {
  const Comparison* comparison = runs.comparison();
  if (comparison == nullptr || comparison->iterations <= steps_without || runs.replay.contains(kReplayedRestarts) ||
      runs.options.exact || runs.is_repeat() || runs.kept_reference) {
    return false;
  }
  if (const Judgement judgement = runs.judge(); judgement.report.verdict == Verdict::kIdentical ||
                                                begins_in_init(judgement.report) || judgement.has_other_samples) {
    return false;
  }
  if (!record_ranks_whole(runs, Phase::kUpdate, "beginning each step of the reference from the ranks' weights")) {
    return runs.comparison() == nullptr;
  }
  runs.replay[kReplayedRestarts] =
      plan_restarts(*runs.comparison(), runs.workspace.claim("restarts"), runs.workspace.path() / run_names::kActual);
  try {
    runs.record_reference();
    runs.neutralised.emplace_back(
        "each step of the reference began from the ranks' weights, so the sensitivity is that of one step");
  } catch (const EarlyVerdict&) {
    runs.replay[kReplayedRestarts].clear();
    runs.record_reference();
  }
  return true;
}

void neutralise(CheckRuns& runs) {
  for (const auto stage : {lower_loss_scale, align_sketches, skip_early_calls, share_seed, require_shared_inputs,
                           sync_initial_weights, replay_ranks_data, align_sketches, restart_long_check}) {
    stage(runs);
  }
}

}  // namespace rankwise::check
