#include <fmt/format.h>

#include <functional>

#include "runtime/pipeline/schedule/simulation.hpp"

namespace rankwise {
namespace {

using Kind = Action::Kind;
using Actions = std::vector<Action>;

Schedule for_each_rank(int ranks, int microbatches, int stages_per_rank, const std::function<Actions(int)>& list) {
  if (std::min({ranks, microbatches, stages_per_rank}) < 1) {
    runtime::refuse_schedule(
        fmt::format("expected positive numbers, got {} ranks, {} microbatches and {} stages per rank", ranks,
                    microbatches, stages_per_rank));
  }
  if (3.0 * ranks * std::max(microbatches, ranks) * stages_per_rank > runtime::kMostActions) {
    runtime::refuse_schedule(fmt::format("{} microbatches on {} ranks with {} stages each are more than {} actions",
                                         microbatches, ranks, stages_per_rank, runtime::kMostActions));
  }
  std::vector<Actions> lists(ranks);
  std::ranges::generate(lists, [&, rank = 0]() mutable { return list(rank++); });
  return Schedule(std::move(lists));
}

/// `lead` forward passes, and then forward and backward passes alternately. `action` makes the n-th of a kind.
Actions alternating(int count, int lead, const std::function<Action(Kind, int)>& action) {
  Actions actions;
  for (int position = 0; position < count + lead; ++position) {
    if (position < count) {
      actions.push_back(action(Kind::kForward, position));
    }
    if (position >= lead) {
      actions.push_back(action(Kind::kBackward, position - lead));
    }
  }
  return actions;
}

Actions one_stage(int rank, int microbatches, int lead) {
  return alternating(microbatches, lead, [&](Kind kind, int microbatch) { return Action{kind, rank, microbatch}; });
}

}  // namespace

Schedule Schedule::gpipe(int ranks, int microbatches) {
  return for_each_rank(ranks, microbatches, 1, [&](int rank) { return one_stage(rank, microbatches, microbatches); });
}

Schedule Schedule::one_f_one_b(int ranks, int microbatches) {
  return for_each_rank(ranks, microbatches, 1,
                       [&](int rank) { return one_stage(rank, microbatches, ranks - 1 - rank); });
}

// Microbatches go in rounds of `ranks`. A short last round is planned as a full one, whose spare actions are dropped.
Schedule Schedule::interleaved(int ranks, int microbatches, int stages_per_rank) {
  return for_each_rank(ranks, microbatches, stages_per_rank, [&](int rank) {
    const int round = ranks * stages_per_rank;
    const int lead = (2 * (ranks - 1 - rank)) + round - ranks;
    Actions actions = alternating((microbatches + ranks - 1) / ranks * round, lead, [&](Kind kind, int position) {
      const int own = position % round / ranks;
      const int stage = ((kind == Kind::kForward ? own : stages_per_rank - 1 - own) * ranks) + rank;
      return Action{kind, stage, (position / round * ranks) + (position % ranks)};
    });
    std::erase_if(actions, [&](const Action& action) { return action.microbatch >= microbatches; });
    return actions;
  });
}

// Rank r runs its weight parts r microbatches late, so every rank holds as many activations as 1F1B's first rank.
Schedule Schedule::zero_bubble(int ranks, int microbatches) {
  return for_each_rank(ranks, microbatches, 1, [&](int rank) {
    Actions actions;
    int weights = 0;
    for (const auto& [kind, stage, microbatch] : one_stage(rank, microbatches, ranks - 1 - rank)) {
      actions.push_back({kind == Kind::kForward ? kind : Kind::kBackwardInput, stage, microbatch});
      const int due = microbatch + 1 == microbatches ? microbatches : microbatch + 1 - rank;
      while (kind == Kind::kBackward && weights < due) {
        actions.push_back({Kind::kBackwardWeight, stage, weights++});
      }
    }
    return actions;
  });
}

Schedule runtime::forward_only(const Schedule& like, int microbatches) {
  return for_each_rank(like.ranks(), microbatches, (like.stages() + like.ranks() - 1) / like.ranks(), [&](int rank) {
    Actions actions;
    for (int stage = 0; stage < like.stages(); ++stage) {
      for (int microbatch = 0; like.rank_of(stage) == rank && microbatch < microbatches; ++microbatch) {
        actions.push_back({Kind::kForward, stage, microbatch});
      }
    }
    std::ranges::stable_sort(actions, {}, [](const Action& action) { return action.stage + action.microbatch; });
    return actions;
  });
}

}  // namespace rankwise
