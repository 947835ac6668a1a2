#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "tensor/dtype.hpp"

// Conversion between DType and LibTorch's ScalarType.
namespace rankwise::tensor {

/// Empty for quantized, packed and opaque types.
std::optional<DType> dtype_of(c10::ScalarType type);

c10::ScalarType scalar_type_of(DType dtype);

}  // namespace rankwise::tensor
