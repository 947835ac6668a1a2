#include <fmt/format.h>

#include <chrono>
#include <climits>

#include "check/align/replay.hpp"
#include "check/align/tuning.hpp"
#include "check/driver/stages.hpp"
#include "check/judge/coverage.hpp"
#include "check/trace/facts.hpp"
#include "check/trace/writer.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

std::uintmax_t reference_bytes(const CheckRuns& runs) {
  std::uintmax_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(runs.workspace.path() / run_names::kReference / "tensors")) {
    bytes += entry.file_size();
  }
  return bytes;
}

template <typename Test>
bool any_log(const std::vector<Run>& runs, const Test& test) {
  return std::ranges::any_of(runs, [&](const Run& run) { return std::ranges::any_of(run.ranks, test); });
}

// The reference runs on after its last step, so that a program that only evaluates and then ends is compared to its
// end. If it fails after the steps of the check, it is recorded again without running on.
void record_first_reference(CheckRuns& runs) {
  runs.settings.looks_ahead = !runs.options.has_own_steps;
  try {
    runs.record_reference();
    runs.settings.looks_ahead = false;
    runs.has_no_more_calls = fact_of(runs.reference, facts::kEnds).has_value();
    if (fact_of(runs.reference, facts::kEndsAfterCalls)) {
      ++runs.settings.steps;
      runs.record_reference();
    }
  } catch (const EarlyVerdict&) {
    const bool took_steps = any_log(read_trace(runs.workspace.path() / run_names::kReference), [&](const RankLog& log) {
      return count_steps(log).steps >= runs.options.recording.steps;
    });
    if (runs.options.has_own_steps || !took_steps) {
      throw;
    }
    runs.settings.looks_ahead = false;
    runs.settings.steps = runs.options.recording.steps;
    runs.record_reference();
  }
}

// If the reference ended without training, every later run can stop after its first model calls.
void shorten_inference(CheckRuns& runs) {
  const auto trains = [](const RankLog& log) { return !log.steps.empty() || !log.unstepped.empty(); };
  const auto has_more_calls = [&](const RankLog& log) {
    std::map<ModulePath, int> passes;
    return std::ranges::any_of(log.calls, [&](const CallEvent& call) {
      return call.parent < 0 && !call.mark && ++passes[{call.model, call.name}] > runs.settings.steps;
    });
  };
  runs.settings.never_trains = !any_log(runs.reference, trains);
  if (runs.settings.never_trains && any_log(runs.reference, has_more_calls)) {
    runs.record_reference();
  }
}

// A scouting run, which keeps no tensors, finds how many steps it takes to exercise what the first steps did not.
int steps_to_exercise(CheckRuns& runs) {
  RecordSettings scouting = runs.settings;
  scouting.scouting = true;
  scouting.steps = tuning::kMaxSteps;
  auto next_poll = std::chrono::steady_clock::now();
  const Recording scout = runs.try_reference("scout", scouting, [&](const fs::path& trace) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_poll) {
      return false;
    }
    const std::vector<Run> so_far = read_trace(trace);
    next_poll = now + (10 * (std::chrono::steady_clock::now() - now));
    return steps_taken(so_far) > runs.settings.steps &&
           training_coverage(so_far.back(), finished_iterations(so_far.back())).missing.empty();
  });
  return scout.runs.empty() ? 0 : std::min(training_coverage(scout.runs.back(), INT_MAX).steps, tuning::kMaxSteps);
}

void add_steps_until_exercised(CheckRuns& runs) {
  if (runs.options.has_own_steps || runs.has_no_more_calls || steps_taken(runs.reference) == 0 ||
      !runs.reference.back().ranks.front().stopped ||
      training_coverage(runs.reference.back(), INT_MAX).missing.empty()) {
    return;
  }
  // The disk must hold both sides and a repeat.
  const std::uintmax_t per_step = 3 * reference_bytes(runs) / runs.settings.steps;
  const std::uintmax_t fitting = fs::space(runs.workspace.path()).available / std::max<std::uintmax_t>(1, per_step);
  if (const int steps = static_cast<int>(std::min<std::uintmax_t>(steps_to_exercise(runs), fitting));
      steps > runs.settings.steps) {
    runs.settings.steps = steps;
    runs.record_reference();
  }
}

// Ranks may run out of data before the steps that were added.
void drop_unreached_steps(CheckRuns& runs) {
  const int reached = std::min(steps_taken(runs.actual), steps_taken(runs.reference));
  if (steps_taken(runs.actual) != steps_taken(runs.reference) && reached >= runs.options.recording.steps &&
      reached < runs.settings.steps) {
    runs.settings.steps = reached;
    runs.record_reference();
    runs.record_actual();
  }
}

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
    runs.neutralised.push_back(fmt::format("the GradScaler began at {}, so that neither run skips a step", cap));
    runs.record_reference();
    runs.record_actual();
  }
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
                               plan_join(*comparison).replay.is_null();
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
    throw EarlyVerdict{
        inconclusive("with no seed, each rank draws weights and data of its own; call torch.manual_seed "
                     "with one seed before the model is built, and split the data with a DistributedSampler")};
  }
}

void sync_initial_weights(CheckRuns& runs) {
  if (runs.options.sync_init && begins_in_init(runs.traces().judge({}).report) && runs.comparison() != nullptr) {
    const Comparison& comparison = *runs.comparison();
    runs.judge_options.guessed_layout = std::ranges::any_of(comparison.pairs, [](const TensorPair& pair) {
      return pair.phase == Phase::kInit && pair.alignment == Alignment::kGuessed;
    });
    runs.replay[kReplayedWeights] = assemble_weights(comparison, runs.workspace.claim("weights"));
    runs.neutralised.emplace_back("the reference began from the ranks' weights (--sync-init)");
    runs.record_reference();
  }
}

void join_batches(CheckRuns& runs) {
  const Comparison* comparison = runs.comparison();
  if (comparison == nullptr) {
    return;
  }
  const JoinPlan join = plan_join(*comparison);
  runs.judge_options.join_failure = join.failure;
  if (!join.replay.is_null() && !begins_in_init(runs.traces().judge({}).report)) {
    runs.replay.update(join.replay);
    runs.neutralised.emplace_back("each rank reads batches of its own, so the reference ran on them joined");
    runs.record_reference();
  }
}

}  // namespace

void record_comparable_runs(CheckRuns& runs) {
  record_first_reference(runs);
  shorten_inference(runs);
  add_steps_until_exercised(runs);
  require_space(runs.workspace.path(), reference_bytes(runs));
  runs.record_actual();
  lower_loss_scale(runs);
  share_seed(runs);
  sync_initial_weights(runs);
  join_batches(runs);
  drop_unreached_steps(runs);
}

}  // namespace rankwise::check
