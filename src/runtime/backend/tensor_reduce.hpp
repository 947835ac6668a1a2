#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "runtime/backend/shm/call.hpp"

// Reductions of whole tensors.
namespace rankwise::runtime {

/// The dtype in which values of `dtype` are reduced: float32 for any floating dtype that is narrower.
at::ScalarType widened(at::ScalarType dtype);

/// Computes the same bits as `reduce`, with ATen's operators, for tensors that are sparse or on an accelerator.
at::Tensor reduce_tensors(std::span<const at::Tensor> leaves, Reduction reduction,
                          std::span<const double> factors = {});

}  // namespace rankwise::runtime
