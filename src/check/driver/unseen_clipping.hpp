#pragma once

#include "check/driver/runs.hpp"

namespace rankwise::check {

/// The recorder does not see clipping inside the backward pass, in a compiled kernel or in NumPy. If the reference's
/// gradients have the same norm in every step, both sides take one step with a loss so small that nothing is clipped.
/// A wrong factor in that step replaces `report`, which must be a pass.
void check_unseen_clipping(CheckRuns& runs, report::Report& report);

}  // namespace rankwise::check
