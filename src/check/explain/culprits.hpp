#pragma once

#include <vector>

#include "check/judge/comparison.hpp"

namespace rankwise::check {

/// The ranks that began the backward pass of `round` wrongly, while the others did not. A reduction spreads their fault
/// to every rank's gradients, but the gradient of a model's output is still each rank's own. Empty when that shows
/// none.
std::vector<int> ranks_with_wrong_loss(const Comparison& comparison, int round);

/// The model's parameter at which the error lies, for a target that is an optimizer's flat buffer. Null if unknown.
const TensorEvent* parameter_in_buffer(const Comparison& comparison, const Target& target);

}  // namespace rankwise::check
