#pragma once

#include "operators/judge/assessor.hpp"

namespace rankwise::operators {

/// Raises `result.rounding` where sound kernels get a result as the difference of larger numbers, which no perturbation
/// of the inputs shows. `expected` are all of the call's outputs in float64, and `unit` is the relative size of one
/// rounding.
void allow_cancellation(const Call& call, const Outputs& expected, double unit, const WrongOutput& result);

}  // namespace rankwise::operators
