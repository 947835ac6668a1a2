#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace rankwise {

enum class DType : std::uint8_t { kF64, kF32, kF16, kBF16, kI64, kI32, kI16, kI8, kU8, kBool };

size_t size_of(DType dtype);
bool is_floating(DType dtype);

/// Half the distance from 1 to the next value: the largest relative error of one rounding. Zero for integers.
double unit_roundoff(DType dtype);

/// PyTorch's name, such as "bfloat16".
std::string_view name_of(DType dtype);

/// The name in safetensors files and traces, such as "BF16".
std::string_view code_of(DType dtype);

/// Throws Error for an unknown code.
DType dtype_from_code(std::string_view code);

/// Element `index` of an array that need not be aligned. Integers beyond 2^53 are rounded.
double load(DType dtype, const std::byte* data, std::int64_t index);

/// Whether `value` survives a round trip through a floating `dtype`.
bool representable(DType dtype, double value);

}  // namespace rankwise
