#include <fmt/format.h>

#include <map>

#include "runtime/pipeline/schedule/simulation.hpp"

namespace rankwise {
namespace {

using runtime::label_of;
using runtime::refuse_schedule;
using Kind = Action::Kind;

/// How many microbatches a stage has taken through each part of its work. A whole backward pass is two parts.
struct StageProgress {
  int rank = 0;
  int forward = 0;
  int input = 0;
  int weight = 0;
};

// The order of the microbatches is the order of the gradient's sum, and of the messages between two stages.
void advance(int& count, const Action& action, int rank) {
  if (action.microbatch != count) {
    refuse_schedule(
        fmt::format("rank {} has {} where microbatch {} is due; a stage takes its microbatches once and in order", rank,
                    label_of(action), count));
  }
  ++count;
}

}  // namespace

Schedule::Schedule(std::vector<std::vector<Action>> actions_by_rank) : actions_(std::move(actions_by_rank)) {
  if (actions_.empty() || std::ranges::any_of(actions_, &std::vector<Action>::empty)) {
    refuse_schedule("it needs a rank, and an action for every rank");
  }
  std::map<int, StageProgress> stages;
  bool has_backward = false;
  for (int rank = 0; rank < ranks(); ++rank) {
    for (const Action& action : actions_[rank]) {
      StageProgress& stage = stages.try_emplace(action.stage, StageProgress{rank}).first->second;
      if (action.kind > Kind::kBackwardWeight || action.stage < 0) {
        refuse_schedule(fmt::format("rank {} has an action of kind {} for stage {}, which cannot be", rank,
                                    static_cast<int>(action.kind), action.stage));
      }
      if (stage.rank != rank) {
        refuse_schedule(fmt::format("stage {} lies on ranks {} and {}", action.stage, stage.rank, rank));
      }
      if (action.kind == Kind::kForward) {
        advance(stage.forward, action, rank);
      }
      if (action.kind == Kind::kBackward || action.kind == Kind::kBackwardInput) {
        advance(stage.input, action, rank);
      }
      if (action.kind == Kind::kBackward || action.kind == Kind::kBackwardWeight) {
        advance(stage.weight, action, rank);
      }
      has_backward = has_backward || action.kind != Kind::kForward;
      microbatches_ = std::max(microbatches_, action.microbatch + 1);
    }
  }
  for (int index = 0; const auto& [number, stage] : stages) {
    if (number != index++) {
      refuse_schedule(fmt::format("no rank has stage {}", index - 1));
    }
    const auto require_all = [&, at = number](int count, Kind kind) {
      if (count < microbatches_) {
        refuse_schedule(fmt::format("rank {} lacks {}", stages[at].rank, label_of({kind, at, count})));
      }
    };
    require_all(stage.forward, Kind::kForward);
    if (has_backward) {
      require_all(stage.input, Kind::kBackward);
      require_all(stage.weight, Kind::kBackwardWeight);
    }
    rank_of_.push_back(stage.rank);
  }
  runtime::start_times(*this);
}

}  // namespace rankwise
