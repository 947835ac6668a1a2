#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "tensor/aten/dtype.hpp"
#include "tensor/source.hpp"

namespace rankwise::testing {

/// A TensorSource of a strided tensor's values, dequantized and converted to `type`. A plain CPU tensor of that type is
/// read in place, and must outlive the source. Any other tensor is copied through ATen, one box at a time. Throws
/// std::invalid_argument if `type` has no DType or the tensor's memory was freed.
std::unique_ptr<tensor::TensorSource> source_of(const at::Tensor& tensor, at::ScalarType type);

}  // namespace rankwise::testing
