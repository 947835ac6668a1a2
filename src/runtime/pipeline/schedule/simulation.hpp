#pragma once

#include "rankwise/schedule.hpp"

namespace rankwise::schedule {

/// Of all ranks together.
inline constexpr std::int64_t kMostActions = 1 << 22;

/// Throws std::invalid_argument.
[[noreturn]] void refuse(const std::string& why);

std::string label_of(const Action& action);

inline int duration_of(const Action& action) { return action.kind == Action::Kind::kBackward ? 2 : 1; }

/// When each action of each rank begins. Throws for a deadlock, with what each rank waits for.
std::vector<std::vector<int>> start_times(const Schedule& schedule);

}  // namespace rankwise::schedule
