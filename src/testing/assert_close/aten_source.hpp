#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "tensor/aten/dtype.hpp"
#include "tensor/source.hpp"

namespace rankwise::testing {

/// The values of a strided tensor, dequantized and converted to `type`. A plain CPU tensor of that type is read where
/// it lies, and must outlive the source. Any other is copied through ATen, one box at a time. Throws
/// std::invalid_argument if `type` has no DType or the tensor's memory was freed.
std::unique_ptr<tensor::TensorSource> source_of(const at::Tensor& tensor, at::ScalarType type);

}  // namespace rankwise::testing
