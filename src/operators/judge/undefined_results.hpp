#pragma once

#include "operators/judge/call.hpp"

namespace rankwise::operators {

/// Why sound kernels may give different results for these inputs, or null. `actual` is what the call gave.
const char* why_undefined(const Call& call, const Outputs& actual);

}  // namespace rankwise::operators
