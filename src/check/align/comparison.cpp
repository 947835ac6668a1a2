#include "check/judge/comparison.hpp"

#include <algorithm>
#include <optional>
#include <set>

namespace rankwise::check {
namespace {

// A run that computes gradients and never applies them is comparable with inference for as long as that lasts.
int rounds_with_initial_weights(const Run& run) {
  int rounds = std::max(1, finished_rounds(run));
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent& event : log.tensors) {
      if (event.role != Role::kUpdated) {
        continue;
      }
      const TensorEvent* initial = log.find("initial/" + std::to_string(event.model) + "/" + event.name);
      if (initial == nullptr || initial->hash != event.hash) {
        rounds = std::min(rounds, event.round + 1);
      }
    }
  }
  return rounds;
}

// Tests often give every rank one input on purpose. Nobody means a DataLoader to.
void add_gap_if_ranks_repeat_one_another(Comparison& comparison) {
  const Run& actual = *comparison.actual;
  if (!comparison.gaps.empty() || comparison.layout.paired || !actual.fact("data_parallel") ||
      actual.ranks.front().batches.empty() || comparison.batch_is_split) {
    return;
  }
  const Target* first = nullptr;
  for (const Target& target : comparison.targets) {
    if (target.phase == report::Phase::kInput && target.call->grad) {
      if (target.pieces.size() > 1 || target.pieces[0].ranks.size() < actual.ranks.size() || !target.covered) {
        return;
      }
      first = first == nullptr ? &target : first;
    }
  }
  if (first != nullptr && !comparison.inputs_unaligned) {
    const std::vector<int>& ranks = first->pieces[0].ranks;
    comparison.gaps.push_back({.round = first->round,
                               .name = first->name.empty() ? first->call->type : first->name,
                               .shape = first->expected.shape,
                               .repeating_ranks = {ranks.begin() + 1, ranks.end()}});
  }
}

}  // namespace

int finished_rounds(const Run& run) {
  std::optional<int> rounds;
  for (const RankLog& log : run.ranks) {
    if (log.steps.empty() && log.ended) {
      continue;
    }
    int finished = log.steps.empty() ? 0 : log.steps.back().round + 1;
    // A log that is cut off may lack a second optimizer's step, unless it has gone on to the next round.
    if (!log.ended && (log.tensors.empty() || log.tensors.back().round < finished)) {
      --finished;
    }
    finished = std::clamp(finished, 0, static_cast<int>(log.steps.size()));
    rounds = std::min(rounds.value_or(finished), finished);
  }
  return rounds.value_or(0);
}

int Comparison::step_of(int round) const {
  const auto found = steps.lower_bound(round);
  return found != steps.end() ? found->second : (steps.empty() ? round : steps.rbegin()->second + 1);
}

void Comparison::leave_out(std::string name, std::string why) {
  ++not_compared;
  unchecked.push_back({std::move(name), std::move(why)});
}

bool Comparison::splits_nothing() const {
  const auto is_whole_everywhere = [&](const Target& target) {
    if (target.pieces.size() != 1 || count_of(target.pieces[0].spans) != tensor::numel_of(target.expected.shape)) {
      return false;
    }
    const Piece& piece = target.pieces[0];
    std::set<std::string> gradients;
    for (auto rank = piece.ranks.begin(); target.phase == report::Phase::kForward && rank != piece.ranks.end();
         ++rank) {
      const TensorEvent* gradient = output_gradient(*actual->rank(*rank), *piece.value.terms.front().event);
      gradients.insert(gradient == nullptr ? "" : gradient->hash);
    }
    const bool is_evaluation = target.call != nullptr && !target.call->grad && !forward_only;
    return gradients.size() <= 1 &&
           (piece.ranks.size() == actual->ranks.size() || is_evaluation || target.call == nullptr);
  };
  return actual->world > 1 && !batch_is_split && !targets.empty() && std::ranges::all_of(targets, is_whole_everywhere);
}

Comparison compare_runs(const Run& reference, const Run& actual) {
  Comparison comparison{.reference = &reference, .actual = &actual, .layout = learn_layout(reference, actual)};
  comparison.rounds = std::min(finished_rounds(reference), finished_rounds(actual));
  comparison.forward_only = comparison.rounds == 0;
  for (const RankLog& log : reference.ranks) {
    std::ranges::for_each(log.steps,
                          [&](const StepEvent& step) { comparison.steps.try_emplace(step.round, step.step); });
  }
  const auto ran_to_its_end = [](const RankLog& log) { return log.ended && !log.stopped; };
  const auto calls_later = [&](const RankLog& log) {
    return !log.calls.empty() && log.calls.back().round == comparison.rounds;
  };
  comparison.has_later_calls = !comparison.forward_only && finished_rounds(reference) == finished_rounds(actual) &&
                               std::ranges::all_of(reference.ranks, ran_to_its_end) &&
                               std::ranges::all_of(actual.ranks, ran_to_its_end) &&
                               std::ranges::any_of(actual.ranks, calls_later);
  add_parameter_targets(comparison);
  if (comparison.forward_only) {
    comparison.rounds = std::max(rounds_with_initial_weights(reference), rounds_with_initial_weights(actual));
  }
  add_activation_targets(comparison);
  // Inputs and outputs interleave when a round has several passes.
  std::ranges::stable_sort(comparison.targets, {}, [](const Target& target) {
    const report::Phase phase = target.phase == report::Phase::kInput ? report::Phase::kForward : target.phase;
    return std::tuple(target.round, phase, !target.unclipped, target.order);
  });
  add_gap_if_ranks_repeat_one_another(comparison);
  return comparison;
}

}  // namespace rankwise::check
