#include "check/align/comparison.hpp"

#include <algorithm>

#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

// A run that computes gradients and never applies them is comparable with inference for as long as that lasts.
int iterations_with_initial_weights(const Run& run) {
  int iterations = std::max(1, finished_iterations(run));
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent& event : log.tensors) {
      if (event.role != Role::kUpdated) {
        continue;
      }
      const TensorEvent* initial = log.find("initial/" + std::to_string(event.model) + "/" + event.name);
      if (initial == nullptr || initial->hash != event.hash) {
        iterations = std::min(iterations, event.iteration + 1);
      }
    }
  }
  return iterations;
}

// Equal inputs on all data-parallel ranks are a fault only if they come from a DataLoader: tests do it on purpose.
void find_duplicated_batches(Comparison& comparison) {
  const Run& actual = *comparison.actual;
  if (!comparison.sample_mismatches.empty() || comparison.layout.paired || !actual.fact(facts::kDataParallel) ||
      actual.ranks.front().batches.empty() || comparison.batch_is_split) {
    return;
  }
  const TensorPair* first = nullptr;
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase == Phase::kInput && pair.call->grad) {
      if (pair.shards.size() > 1 || pair.shards[0].ranks.size() < actual.ranks.size() || !pair.covered) {
        return;
      }
      first = first == nullptr ? &pair : first;
    }
  }
  if (first != nullptr && !comparison.inputs_unaligned) {
    const std::vector<int>& ranks = first->shards[0].ranks;
    comparison.sample_mismatches.push_back({.iteration = first->iteration,
                                            .name = first->display_name(),
                                            .shape = first->reference.shape,
                                            .repeating_ranks = {ranks.begin() + 1, ranks.end()}});
  }
}

}  // namespace

std::int64_t count_first_passes(const Run& run) {
  const RankLog& log = run.ranks.front();
  return std::ranges::count_if(
      log.calls, [&](const CallEvent& call) { return call.iteration == 0 && log.trained_passes.contains(call.id); });
}

bool makes_more_passes(const Comparison& comparison) {
  return count_first_passes(*comparison.reference) > count_first_passes(*comparison.actual);
}

int finished_iterations(const Run& run) {
  std::optional<int> iterations;
  for (const RankLog& log : run.ranks) {
    if (log.steps.empty() && log.ended) {
      continue;
    }
    int finished = count_steps(log).iterations;
    // A truncated log may lack a second optimizer's step, unless it has gone on to the next iteration.
    if (!log.ended && (log.tensors.empty() || log.tensors.back().iteration < finished)) {
      --finished;
    }
    finished = std::clamp(finished, 0, static_cast<int>(log.steps.size()));
    iterations = std::min(iterations.value_or(finished), finished);
  }
  return iterations.value_or(0);
}

int Comparison::step_of(int iteration) const {
  const auto found = steps.lower_bound(iteration);
  return found != steps.end() ? found->second : (steps.empty() ? iteration : steps.rbegin()->second + 1);
}

bool Comparison::splits_nothing() const {
  const auto is_whole_everywhere = [&](const TensorPair& pair) {
    if (pair.shards.size() != 1 || pair.shards[0].distance.count != tensor::numel_of(pair.reference.shape)) {
      return false;
    }
    const Shard& shard = pair.shards[0];
    std::set<std::string> gradients;
    for (auto rank = shard.ranks.begin(); pair.phase == Phase::kForward && rank != shard.ranks.end(); ++rank) {
      const TensorEvent* gradient = output_gradient(*actual->rank(*rank), *shard.value.terms.front().event);
      gradients.insert(gradient == nullptr ? "" : gradient->hash);
    }
    const bool is_evaluation = pair.call != nullptr && !pair.call->grad && !forward_only;
    return gradients.size() <= 1 &&
           (shard.ranks.size() == actual->ranks.size() || is_evaluation || pair.call == nullptr);
  };
  return actual->world > 1 && !batch_is_split && !pairs.empty() && std::ranges::all_of(pairs, is_whole_everywhere);
}

Comparison compare_runs(const Run& reference, const Run& actual) {
  Comparison comparison{.reference = &reference, .actual = &actual, .layout = infer_layout(reference, actual)};
  comparison.unaligned = comparison.layout.unaligned;
  comparison.iterations = std::min(finished_iterations(reference), finished_iterations(actual));
  comparison.forward_only = comparison.iterations == 0;
  for (const RankLog& log : reference.ranks) {
    std::ranges::for_each(log.steps,
                          [&](const StepEvent& step) { comparison.steps.try_emplace(step.iteration, step.step); });
  }
  comparison.both_ended = finished_iterations(reference) == finished_iterations(actual) &&
                          std::ranges::all_of(reference.ranks, &RankLog::ran_to_its_end) &&
                          std::ranges::all_of(actual.ranks, &RankLog::ran_to_its_end);
  const auto calls_later = [&](const RankLog& log) {
    return !log.calls.empty() && log.calls.back().iteration == comparison.iterations;
  };
  comparison.has_later_calls =
      !comparison.forward_only && comparison.both_ended && std::ranges::any_of(actual.ranks, calls_later);
  add_parameter_pairs(comparison);
  if (comparison.forward_only) {
    comparison.iterations =
        std::max(iterations_with_initial_weights(reference), iterations_with_initial_weights(actual));
  }
  add_activation_pairs(comparison);
  // Inputs and outputs interleave when an iteration has several passes.
  std::ranges::stable_sort(comparison.pairs, {}, [](const TensorPair& pair) {
    const Phase phase = pair.phase == Phase::kInput ? Phase::kForward : pair.phase;
    return std::tuple(pair.iteration, phase, !pair.unclipped, pair.order);
  });
  find_duplicated_batches(comparison);
  if (!comparison.forward_only) {
    add_state_pairs(comparison);
  }
  add_saved_pairs(comparison);
  // A count of steps says least about a fault, and the weights' own values most.
  std::ranges::stable_sort(comparison.state, {}, [](const TensorPair& pair) {
    return std::tuple(pair.iteration, pair.phase, tensor::numel_of(pair.reference.shape) == 1, pair.order);
  });
  return comparison;
}

bool is_unclipped(const TensorEvent& event) {
  return event.role == Role::kGradient && event.key.starts_with(std::to_string(event.iteration) + "/unclipped/");
}

}  // namespace rankwise::check
