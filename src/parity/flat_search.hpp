#pragma once

#include <vector>

#include "parity/spans.hpp"

namespace rankwise {

/// Finds runs of `flat` in `tensors`, and returns the spans for each of those. A constant run could lie anywhere, so it
/// is placed only next to a run that is found, in the order of `tensors`.
std::vector<Spans> find_runs(const TensorView& flat, const std::vector<TensorView>& tensors);

}  // namespace rankwise
