#pragma once

#include "operators/judge/call.hpp"
#include "operators/judge/tuning.hpp"

namespace rankwise::operators {

/// The limits for `output`, whose one rounding is `unit`, which is not zero. They grow with the length of the call's
/// sums.
tuning::Limits limits_for(const Call& call, const Outputs& outputs, const Output& output, double unit);

}  // namespace rankwise::operators
