#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "runtime/backend/shm/call.hpp"

namespace rankwise::comm {

/// The dtype in which values of `dtype` are reduced: float32 for any floating dtype that is narrower.
at::ScalarType widened(at::ScalarType dtype);

/// What shm::reduce computes, by ATen's operators, for tensors that are sparse or on an accelerator.
at::Tensor fold(std::span<const at::Tensor> leaves, shm::Reduction reduction, std::span<const double> factors = {});

}  // namespace rankwise::comm
