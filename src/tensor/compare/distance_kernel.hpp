#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/compare/distance.hpp"
#include "tensor/dtype.hpp"

// The vector kernel behind `distance`.
namespace rankwise::tensor {

/// Measures `rows` consecutive rows of `length` elements, which need not be aligned, and fills in only the five sums. A
/// non-finite element makes `error2` non-finite, and the caller must then fall back to a scalar loop.
using DistanceKernel = Distance (*)(const std::byte* actual, const std::byte* expected, std::int64_t rows,
                                    std::int64_t length);

/// The best kernel that this processor has for two tensors of `dtype`, or null for integers.
DistanceKernel distance_kernel_for(DType dtype);

}  // namespace rankwise::tensor
