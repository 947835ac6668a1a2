#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/compare/distance.hpp"
#include "tensor/dtype.hpp"

namespace rankwise::tensor {

/// Measures `rows` consecutive rows of `length` elements, which need not be aligned. It fills in only the five sums.
/// An element that is not finite makes `error2` not finite, and the caller must then measure the block another way.
using Kernel = Distance (*)(const std::byte* actual, const std::byte* expected, std::int64_t rows, std::int64_t length);

/// The best kernel that this processor has for two tensors of `dtype`, or null for integers.
Kernel kernel_for(DType dtype);

}  // namespace rankwise::tensor
