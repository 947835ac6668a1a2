#pragma once

#include <algorithm>

#include "rankwise/schedule.hpp"

namespace rankwise::schedule {

/// The same stages on the same ranks, with no backward pass.
Schedule forward_only(const Schedule& like, int microbatches);

/// Whether there are backward passes. One rank tells, since a schedule has them for every stage or for none.
inline bool trains(const Schedule& schedule) {
  return std::ranges::any_of(schedule.actions(0),
                             [](const Action& action) { return action.kind != Action::Kind::kForward; });
}

}  // namespace rankwise::schedule
