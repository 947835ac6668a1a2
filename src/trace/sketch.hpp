#pragma once

#include <span>

#include "trace/calls.hpp"

namespace rankwise {

/// Whether `result`, of `count` elements, can be the reduction of `terms`, one from each rank. Any order of summation
/// passes, in the dtype's precision or a higher one, and so does whatever the sketches cannot decide.
bool may_be_reduction(Reduction reduction, std::span<const Sketch> terms, const Sketch& result, std::int64_t count);

}  // namespace rankwise
