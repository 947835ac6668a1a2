#include "runtime/pipeline/schedule/simulation.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <optional>
#include <stdexcept>
#include <utility>

namespace rankwise {
namespace runtime {
namespace {

using Kind = Action::Kind;

/// The action that this one directly depends on.
std::optional<Action> needed_by(const Action& action, int stages) {
  const auto [kind, stage, microbatch] = action;
  if (kind == Kind::kForward) {
    return stage == 0 ? std::nullopt : std::optional(Action{kind, stage - 1, microbatch});
  }
  if (kind == Kind::kBackwardWeight) {
    return Action{Kind::kBackwardInput, stage, microbatch};
  }
  return stage + 1 == stages ? Action{Kind::kForward, stage, microbatch} : Action{kind, stage + 1, microbatch};
}

}  // namespace

void refuse_schedule(const std::string& why) { throw std::invalid_argument("Schedule: " + why); }

std::string label_of(const Action& action) {
  return fmt::format("{}{}{}", action.stage, "FBIW"[static_cast<int>(action.kind)], action.microbatch);
}

// A send never waits, so a rank stops only for a result that has not been made.
std::vector<std::vector<int>> start_times(const Schedule& schedule) {
  std::vector<std::vector<int>> starts(schedule.ranks());
  std::vector<int> clocks(schedule.ranks());
  // When the forward pass, and the input part of the backward pass, of each stage and microbatch end.
  std::vector<std::array<std::optional<int>, 2>> ends(static_cast<size_t>(schedule.stages()) * schedule.microbatches());
  const auto end_of = [&](const Action& action) -> std::optional<int>& {
    return ends[(action.stage * schedule.microbatches()) + action.microbatch][action.kind == Kind::kForward ? 0 : 1];
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      for (const auto& actions = schedule.actions(rank); starts[rank].size() < actions.size(); moved = true) {
        const Action& action = actions[starts[rank].size()];
        const std::optional<Action> needed = needed_by(action, schedule.stages());
        const std::optional<int> ready = needed ? end_of(*needed) : 0;
        if (!ready) {
          break;
        }
        clocks[rank] = starts[rank].emplace_back(std::max(clocks[rank], *ready)) + duration_of(action);
        if (action.kind != Kind::kBackwardWeight) {
          end_of(action) = clocks[rank];
        }
      }
    }
  }
  std::vector<std::string> waits;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    if (const auto& actions = schedule.actions(rank); starts[rank].size() < actions.size()) {
      const Action& action = actions[starts[rank].size()];
      const Action needed = *needed_by(action, schedule.stages());
      waits.push_back(fmt::format("rank {} waits in {} for {} of rank {}", rank, label_of(action), label_of(needed),
                                  schedule.rank_of(needed.stage)));
    }
  }
  if (!waits.empty()) {
    refuse_schedule(fmt::format("it would deadlock: {}", fmt::join(waits, "; ")));
  }
  return starts;
}

}  // namespace runtime

std::string Schedule::timeline() const {
  const auto starts = runtime::start_times(*this);
  const size_t cell = runtime::label_of({Action::Kind::kForward, stages() - 1, microbatches() - 1}).size() + 1;
  std::string text;
  for (int rank = 0; rank < ranks(); ++rank) {
    text += fmt::format("rank {:<{}} ", rank, fmt::formatted_size("{}", ranks() - 1) + 1);
    int clock = 0;
    for (size_t i = 0; const Action& action : actions(rank)) {
      for (const int start = starts[rank][i++]; clock < start; ++clock) {
        text += fmt::format("{:<{}}", ".", cell);
      }
      const int duration = runtime::duration_of(action);
      const std::string label = runtime::label_of(action);
      text += label + std::string((duration * cell) - label.size() - 1, duration > 1 ? '-' : ' ') + ' ';
      clock += duration;
    }
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  return text;
}

double Schedule::idle_share() const {
  const auto starts = runtime::start_times(*this);
  int length = 0;
  for (int rank = 0; rank < ranks(); ++rank) {
    length = std::max(length, starts[rank].back() + runtime::duration_of(actions(rank).back()));
  }
  const double work = static_cast<double>(stages()) * microbatches() * (runtime::trains(*this) ? 3 : 1);
  return 1 - (work / ranks() / length);
}

}  // namespace rankwise
