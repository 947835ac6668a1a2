#pragma once

#include <vector>

#include "check/judge/comparison.hpp"

namespace rankwise::check {

/// The ranks whose part of a weight kept its very bits in a step that should have changed it. Such an update can be far
/// below any limit, as in a warm-up in bfloat16. The step's gradients must have been found right.
///
/// A part should have changed if the reference's changed by more than rounding can withhold, or if another rank's copy
/// changed and the ranks' gradients have had equal bits.
std::vector<int> ranks_that_missed_update(const Comparison& comparison, const Target& update);

}  // namespace rankwise::check
