// Gives the reference what is rightly the ranks' own: their batches, draws and batch statistics.

#include <fmt/format.h>

#include "check/driver/stages.hpp"
#include "check/judge/unequal_reference.hpp"
#include "check/replay/batch_size.hpp"
#include "check/replay/plan.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

// Whether a pass that draws or normalises has inputs of one shape, which it may concatenate, as with several crops.
bool is_given_several_views(const RankLog& log) {
  std::set<int> passes;
  std::ranges::for_each(log.with_role(Role::kDraw), [&](const TensorEvent* draw) { passes.insert(draw->call); });
  std::ranges::for_each(log.calls,
                        [&](const CallEvent& call) { passes.insert(call.batch_statistics ? call.pass : -1); });
  std::set<std::tuple<int, tensor::Shape, tensor::DType>> seen;
  return std::ranges::any_of(log.data_inputs(), [&](const TensorEvent* input) {
    return passes.contains(input->call) && !seen.emplace(input->call, input->shape, input->dtype).second;
  });
}

// A model that the ranks first call after an epoch may have no equal yet: the reference's epoch is longer until its
// batches are joined.
bool differ_from_the_start(const Judgement& judgement) {
  const auto is_late = [](const RecordedTensor& term) { return term.event->iteration > 0; };
  return begins_in_init(judgement.report) &&
         (judgement.first() == nullptr || std::ranges::none_of(judgement.first()->terms(), is_late));
}

// With a larger batch size, a loader that the ranks do not split ends before it has given all of their batches.
bool lacks_planned_batches(const CheckRuns& runs) {
  return std::ranges::any_of(runs.reference.back().ranks, [&](const RankLog& log) {
    const nlohmann::json& planned = runs.replay.at(kReplayedBatches).at(log.rank);
    return std::ranges::any_of(log.batches,
                               [&](const BatchEvent& batch) { return batch.rows == 0 && planned.contains(batch.id); });
  });
}

// Records the reference with the joined size in its command. If that does not work, the caller must record it again.
bool record_with_batch_size(CheckRuns& runs, const JoinedBatchSize& joined) {
  runs.replay[kReplayedBatchSize] = joined.words;
  try {
    runs.record_reference();
  } catch (const EarlyVerdict&) {
    runs.reference.clear();
  }
  // A script in between may not have passed the option on.
  if (runs.reference.empty() || lacks_planned_batches(runs) ||
      std::ranges::count(runs.reference.back().ranks.front().batches, joined.size, &BatchEvent::rows) == 0) {
    runs.replay.erase(kReplayedBatchSize);
    return false;
  }
  runs.first_rank_repeated[kReplayedBatchSize] = joined.words;
  return true;
}

// The program has divided its loss by the batch size of its option, or cut the joined batch to that size.
bool may_use_batch_size(CheckRuns& runs) {
  const report::Report report = runs.judge().report;
  return (is_mismatch(report) && report.findings.front().cause == Cause::kScale) ||
         (runs.comparison() != nullptr && makes_more_passes(*runs.comparison()));
}

// The options for the batch size keep their values unless the program shows that it needs the joined size in them.
void record_joined(CheckRuns& runs, const JoinedBatchSize& joined) {
  try {
    runs.record_reference();
  } catch (const EarlyVerdict&) {
    if (joined.words.empty() || !record_with_batch_size(runs, joined)) {
      throw;
    }
    return;
  }
  if (!joined.words.empty() && may_use_batch_size(runs) && !record_with_batch_size(runs, joined)) {
    runs.record_reference();
  }
}

JoinedBatchSize batch_size_for(const CheckRuns& runs, const Comparison& comparison) {
  std::set<std::int64_t> own;
  std::ranges::transform(comparison.actual->ranks.front().batches, std::inserter(own, own.end()), &BatchEvent::rows);
  const int factor = comparison.actual->count_data_groups() / comparison.reference->count_data_groups();
  if (!runs.judge_options.same_program || factor < 2 || makes_more_passes(comparison)) {
    return {};
  }
  const std::string defaults = comparison.reference->fact(facts::kDefaultOptions).value_or("");
  return joined_batch_size(runs.options.reference.command, defaults, own, factor);
}

}  // namespace

void replay_ranks_data(CheckRuns& runs) {
  const Comparison* comparison = runs.comparison();
  if (comparison == nullptr || differ_from_the_start(runs.traces().judge({}))) {
    return;
  }
  const nlohmann::json weights = runs.replay;
  const bool has_other_generator = !weights.empty() || !runs.judge_options.same_device;
  const auto plan_for = [&](Takes takes) {
    ReplayPlan plan =
        plan_replay(*comparison, {runs.workspace.path() / run_names::kActual, has_other_generator, takes});
    if (!plan.replay.empty()) {
      plan.replay.update(weights);
    }
    return plan;
  };
  const ReplayPlan plan = plan_for(Takes::kAllRanks);
  runs.first_rank_repeated = plan_for(Takes::kFirstRankRepeated).replay;
  runs.first_rank_alone = plan_for(Takes::kFirstRankAlone).replay;
  runs.judge_options.join_failure = plan.failure;
  if (runs.kept_reference && !plan.replay.empty() && runs.kept_reference->replayed_ranks != comparison->actual->world) {
    throw EarlyVerdict{
        inconclusive("each rank has data of its own, which a kept reference cannot be given; keep the reference of a "
                     "check of this layout")};
  }
  if (plan.replay.empty() || runs.kept_reference) {
    return;
  }
  const JoinedBatchSize joined = plan.enlarges_batches ? batch_size_for(runs, *comparison) : JoinedBatchSize{};
  try {
    runs.replay = plan.replay;
    record_joined(runs, joined);
    // Only right outputs show which dimension of a draw has the samples. Sequences often have them second.
    if (fact_of(runs.reference, facts::kGuessedJoin) && !runs.replay.contains(kReplayedBatches) &&
        !runs.judge().why_no_reference.empty()) {
      runs.replay[kReplayedDraws][kGrowingDim] = 1;
      runs.record_reference();
    }
    if (is_given_several_views(runs.actual.back().ranks.front()) && !runs.judge().why_no_reference.empty()) {
      runs.replay[kReplayedDraws][kViewsFirst] = true;
      runs.record_reference();
    }
    std::ranges::copy(plan.neutralised, std::back_inserter(runs.neutralised));
    if (runs.replay.contains(kReplayedBatchSize)) {
      runs.neutralised.push_back(
          fmt::format("the reference's option for the batch size was {}, that of the joined batch", joined.size));
    }
    if (plan.normalises_apart && fact_of(runs.reference, facts::kCompiled)) {
      runs.make_reference_eager();
    }
  } catch (const EarlyVerdict& failed) {
    runs.judge_options.join_failure = fmt::format(
        "each rank has data of its own, and the program fails when given it joined ({}); {}take the batch size from "
        "the batch, {}or divide it by the world size",
        failed.report.findings.empty() ? failed.report.reason : failed.report.findings.front().summary,
        plan.replay.contains(kReplayedBatches) ? "" : kExpectedOfRollouts,
        joined.words.empty() && plan.enlarges_batches ? "give it as an option such as --batch-size, " : "");
    runs.replay = weights;
    runs.record_reference();
  }
}

}  // namespace rankwise::check
