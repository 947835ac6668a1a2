#pragma once

#include <vector>

#include "check/judge/spans.hpp"

namespace rankwise::check {

/// Finds runs of `flat` in `tensors`, and returns the spans for each of those. A constant run could lie anywhere, so it
/// is placed only next to a run that is found, in the order of `tensors`.
std::vector<Spans> find_runs(const tensor::TensorView& flat, const std::vector<tensor::TensorView>& tensors);

/// Where `part` lies in the vector `whole`, if that was dealt out to `count` ranks in equal blocks. Empty unless
/// exactly one size of block and one turn give its values.
Spans find_blocks(const tensor::TensorView& part, const tensor::TensorView& whole, std::int64_t count);

}  // namespace rankwise::check
