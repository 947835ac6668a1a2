#pragma once

#include "check/align/comparison.hpp"

namespace rankwise::check {

/// Whether each data-parallel rank reads a range of the data that one process reads in order. The first rank then takes
/// two steps to read the start of the reference's first batch, and no step has the reference's samples.
bool reads_own_ranges(const Comparison& comparison);

}  // namespace rankwise::check
