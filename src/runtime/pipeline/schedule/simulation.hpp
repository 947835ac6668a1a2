#pragma once

#include <algorithm>

#include "rankwise/schedule.hpp"

// What the runtime derives from a Schedule: its timing, and its forward-only form.
namespace rankwise::runtime {

/// The limit for all ranks together.
inline constexpr std::int64_t kMostActions = 1 << 22;

/// Throws std::invalid_argument.
[[noreturn]] void refuse_schedule(const std::string& why);

std::string label_of(const Action& action);

inline int duration_of(const Action& action) { return action.kind == Action::Kind::kBackward ? 2 : 1; }

/// When each action of each rank begins. Throws for a deadlock, with what each rank waits for.
std::vector<std::vector<int>> start_times(const Schedule& schedule);

/// The same stages on the same ranks, with no backward pass.
Schedule forward_only(const Schedule& like, int microbatches);

/// Whether there are backward passes. Checks one rank, since a schedule has them for every stage or for none.
inline bool trains(const Schedule& schedule) {
  return std::ranges::any_of(schedule.actions(0),
                             [](const Action& action) { return action.kind != Action::Kind::kForward; });
}

}  // namespace rankwise::runtime
