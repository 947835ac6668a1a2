#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/dtype.hpp"

// The rounding noise of a noise run.
namespace rankwise::check {

/// Moves each element `units` rounding units of `precision` up or down, as `seed` and its index decide. Negating
/// `units` reverses every move. Zeros and non-finite values stay, and no value changes sign or becomes infinite.
/// `data` must be aligned for `dtype`. A `precision` finer than `dtype` counts as `dtype`.
void perturb(std::byte* data, std::int64_t count, tensor::DType dtype, tensor::DType precision, std::uint64_t seed,
             int units);

}  // namespace rankwise::check
