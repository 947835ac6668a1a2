#include "check/driver/prepare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <climits>

#include "check/judge/exercise.hpp"
#include "check/judge/replay.hpp"
#include "check/judge/tuning.hpp"
#include "check/trace/writer.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

std::uintmax_t size_on_disk(const fs::path& trace) {
  std::uintmax_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(trace / "tensors")) {
    bytes += entry.file_size();
  }
  return bytes;
}

template <typename Test>
bool any_log(const std::vector<Run>& runs, const Test& test) {
  return std::ranges::any_of(runs, [&](const Run& run) { return std::ranges::any_of(run.ranks, test); });
}

bool begins_in_init(const Judgement& judgement) {
  return is_mismatch(judgement.report) && judgement.report.findings.front().phase == report::Phase::kInit;
}

// A program that takes just the steps of a check, evaluates and ends is compared to its end, if it gets there.
void record_first_reference(CheckRuns& runs) {
  runs.settings.looks_ahead = !runs.options.has_own_steps;
  try {
    runs.record_reference();
    runs.settings.looks_ahead = false;
    runs.has_no_more_calls = fact_of(runs.reference, "ends").has_value();
    if (fact_of(runs.reference, "ends_after_calls")) {
      ++runs.settings.steps;
      runs.record_reference();
    }
  } catch (const Decided&) {
    const bool took_steps = any_log(read_trace(runs.workspace.path() / "reference"), [&](const RankLog& log) {
      return !log.steps.empty() && log.steps.back().step + 1 >= runs.options.recording.steps;
    });
    if (runs.options.has_own_steps || !took_steps) {
      throw;
    }
    runs.settings.looks_ahead = false;
    runs.settings.steps = runs.options.recording.steps;
    runs.record_reference();
  }
}

// The reference has run to its end without training, so every later run can stop after its first model calls.
void shorten_inference(CheckRuns& runs) {
  const auto trains = [](const RankLog& log) { return !log.steps.empty() || !log.unstepped.empty(); };
  const auto has_more_calls = [&](const RankLog& log) {
    std::map<Path, int> passes;
    return std::ranges::any_of(log.calls, [&](const CallEvent& call) {
      return call.parent < 0 && !call.mark && ++passes[{call.model, call.name}] > runs.settings.steps;
    });
  };
  runs.settings.never_trains = !any_log(runs.reference, trains);
  if (runs.settings.never_trains && any_log(runs.reference, has_more_calls)) {
    runs.record_reference();
  }
}

// A run that keeps no tensors finds how many steps it takes to use what the first steps left unused.
int steps_to_exercise(CheckRuns& runs) {
  RecordSettings scouting = runs.settings;
  scouting.scouting = true;
  scouting.steps = tuning::kMostSteps;
  auto next_look = std::chrono::steady_clock::now();
  const Recording scout = runs.try_reference("scout", scouting, [&](const fs::path& trace) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_look) {
      return false;
    }
    const std::vector<Run> so_far = read_trace(trace);
    next_look = now + (10 * (std::chrono::steady_clock::now() - now));
    return steps_of(so_far) > runs.settings.steps &&
           exercise_of(so_far.back(), finished_rounds(so_far.back())).missing.empty();
  });
  return scout.runs.empty() ? 0 : std::min(exercise_of(scout.runs.back(), INT_MAX).steps, tuning::kMostSteps);
}

void add_steps(CheckRuns& runs) {
  if (runs.options.has_own_steps || runs.has_no_more_calls || steps_of(runs.reference) == 0 ||
      !runs.reference.back().ranks.front().stopped || exercise_of(runs.reference.back(), INT_MAX).missing.empty()) {
    return;
  }
  // The disk must hold both sides and a repeat.
  const std::uintmax_t per_step = 3 * size_on_disk(runs.workspace.path() / "reference") / runs.settings.steps;
  const std::uintmax_t fitting = fs::space(runs.workspace.path()).available / std::max<std::uintmax_t>(1, per_step);
  if (const int steps = static_cast<int>(std::min<std::uintmax_t>(steps_to_exercise(runs), fitting));
      steps > runs.settings.steps) {
    runs.settings.steps = steps;
    runs.record_reference();
  }
}

// Ranks may run out of data before the steps that were added.
void drop_unreached_steps(CheckRuns& runs) {
  const int reached = std::min(steps_of(runs.actual), steps_of(runs.reference));
  if (steps_of(runs.actual) != steps_of(runs.reference) && reached >= runs.options.recording.steps &&
      reached < runs.settings.steps) {
    runs.settings.steps = reached;
    runs.record_reference();
    runs.record_actual();
  }
}

// A rank's gradient is larger than the whole batch's, so it overflows at a scale that the reference survives.
void lower_loss_scale(CheckRuns& runs) {
  double& cap = runs.settings.loss_scale;
  for (const auto& scale : {fact_of(runs.reference, "overflow"), fact_of(runs.actual, "overflow")}) {
    if (scale) {
      const double safe = std::stod(*scale) / tuning::kLossScaleRoom;
      cap = cap == 0 ? safe : std::min(safe, cap);
    }
  }
  if (cap > 0) {
    runs.neutralised.push_back(fmt::format("the GradScaler began at {}, so that neither run skips a step", cap));
    runs.record_reference();
    runs.record_actual();
  }
}

// Weights or data that differ because no seed was set are no fault, as long as the ranks agree on shared weights.
void share_seed(CheckRuns& runs) {
  const Comparison* comparison = runs.pairing().only();
  if (comparison == nullptr || !fact_of(runs.actual, "unseeded")) {
    return;
  }
  const Judgement judgement = runs.pairing().judge({});
  const bool weights_differ = begins_in_init(judgement) && !runs.options.sync_init;
  const bool has_own_data = !comparison->gaps.empty();
  const bool slices_own_data = has_own_data && comparison->gaps[0].foreign > 0 &&
                               comparison->gaps[0].foreign <= comparison->gaps[0].unseen &&
                               plan_join(*comparison).replay.is_null();
  if ((!weights_differ && !slices_own_data) ||
      (weights_differ &&
       std::ranges::count(judgement.report.findings, report::Cause::kReplicas, &report::Finding::cause) > 0)) {
    return;
  }
  runs.settings.same_seed = true;
  runs.neutralised.emplace_back("every rank had the same seed until the model was first called");
  if (runs.reference.front().world != 1) {
    runs.record_reference();
  }
  runs.record_actual();
  // Ranks that now have equal data would pass with no reduction at all.
  comparison = runs.pairing().only();
  if (has_own_data && comparison != nullptr && !comparison->batch_is_split && fact_of(runs.actual, "data_parallel") &&
      std::ranges::all_of(comparison->gaps, &SampleGap::is_only_waste)) {
    throw Decided{report::Report{
        .verdict = report::Verdict::kInconclusive,
        .reason = "with no seed, each rank draws weights and data of its own; call torch.manual_seed "
                  "with one seed before the model is built, and split the data with a DistributedSampler"}};
  }
}

void sync_initial_weights(CheckRuns& runs) {
  if (runs.options.sync_init && begins_in_init(runs.pairing().judge({})) && runs.pairing().only() != nullptr) {
    const Comparison& comparison = *runs.pairing().only();
    runs.standard.guessed_layout = std::ranges::any_of(comparison.targets, [](const Target& target) {
      return target.phase == report::Phase::kInit && target.alignment == Alignment::kGuessed;
    });
    runs.replay["weights"] = assemble_weights(comparison, runs.workspace.claim("weights"));
    runs.neutralised.emplace_back("the reference began from the ranks' weights (--sync-init)");
    runs.record_reference();
  }
}

void join_batches(CheckRuns& runs) {
  const Comparison* comparison = runs.pairing().only();
  if (comparison == nullptr) {
    return;
  }
  const Join join = plan_join(*comparison);
  runs.standard.unjoinable = join.obstacle;
  if (!join.replay.is_null() && !begins_in_init(runs.pairing().judge({}))) {
    runs.replay.update(join.replay);
    runs.neutralised.emplace_back("each rank reads batches of its own, so the reference ran on them joined");
    runs.record_reference();
  }
}

}  // namespace

void record_comparable_runs(CheckRuns& runs) {
  record_first_reference(runs);
  shorten_inference(runs);
  add_steps(runs);
  require_space(runs.workspace.path(), size_on_disk(runs.workspace.path() / "reference"));
  runs.record_actual();
  lower_loss_scale(runs);
  share_seed(runs);
  sync_initial_weights(runs);
  join_batches(runs);
  drop_unreached_steps(runs);
}

}  // namespace rankwise::check
