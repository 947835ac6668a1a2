#pragma once

#include "check/align/spans.hpp"

// Finds parameters in the flat buffers that sharded optimizers keep.
namespace rankwise::check {

/// For each of `tensors`, the spans of `flat` that equal a part of it. A constant run could lie anywhere, so it is
/// placed only next to a matched run, in the order of `tensors`.
std::vector<Spans> find_runs(const tensor::TensorView& flat, const std::vector<tensor::TensorView>& tensors);

/// Where `part` lies in the vector `whole`, if that was split block-cyclically among `count` ranks. Empty unless
/// exactly one block size and one rank give its values.
Spans find_blocks(const tensor::TensorView& part, const tensor::TensorView& whole, std::int64_t count);

}  // namespace rankwise::check
