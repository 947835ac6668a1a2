#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>

// Element types, and how to read and round their values without LibTorch.
namespace rankwise::tensor {

enum class DType : std::uint8_t {
  kF64,
  kF32,
  kF16,
  kBF16,
  kI64,
  kI32,
  kI16,
  kI8,
  kU8,
  kBool,
  kU16,
  kU32,
  kU64,
  kF8E4M3,
  kF8E5M2,
  kF8E4M3FNUZ,
  kF8E5M2FNUZ,
  kF8E8M0,
  kC32,  ///< Two float16 values, the real part first.
  kC64,
  kC128
};

size_t size_of(DType dtype);
bool is_floating(DType dtype);  ///< False for complex dtypes, as in PyTorch.
bool is_complex(DType dtype);

/// The dtype of a complex number's real and imaginary parts. A real dtype maps to itself.
DType part_of(DType dtype);

/// Half the distance from 1 to the next value: the largest relative error of one rounding. Zero for integers.
double unit_roundoff(DType dtype);

/// PyTorch's name, such as "bfloat16".
std::string_view name_of(DType dtype);

/// The name in safetensors files and traces, such as "BF16".
std::string_view code_of(DType dtype);

/// Throws Error for an unknown code.
DType dtype_from_code(std::string_view code);

/// Element `index` of an array that need not be aligned. Integers beyond 2^53 are rounded, and a complex number gives
/// its real part.
double load(DType dtype, const std::byte* data, std::int64_t index);

/// Holds every value of every dtype without loss.
using Value = std::complex<long double>;
Value load_exact(DType dtype, const std::byte* data, std::int64_t index);

/// Rounds to float64, float32, float16 or bfloat16. As in PyTorch, the last two are rounded to float32 first.
double round_to(DType dtype, double value);

/// Whether `value` survives a round trip through a floating `dtype`.
bool representable(DType dtype, double value);

}  // namespace rankwise::tensor
