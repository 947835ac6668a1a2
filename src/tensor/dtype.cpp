#include "tensor/dtype.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>

#include "tensor/error.hpp"

namespace rankwise {
namespace {

struct Format {
  std::string_view name;
  std::string_view code;
  size_t size = 0;
  int digits = 0;  ///< Bits of the significand, the implicit one included. Zero for integers.
  /// The range of normal numbers, as std::frexp counts exponents.
  int min_exponent = 0;
  int max_exponent = 0;
};

// In the order of DType.
constexpr std::array<Format, 10> kFormats{{
    {"float64", "F64", 8, 53, -1021, 1024},
    {"float32", "F32", 4, 24, -125, 128},
    {"float16", "F16", 2, 11, -13, 16},
    {"bfloat16", "BF16", 2, 8, -125, 128},
    {"int64", "I64", 8},
    {"int32", "I32", 4},
    {"int16", "I16", 2},
    {"int8", "I8", 1},
    {"uint8", "U8", 1},
    {"bool", "BOOL", 1},
}};

const Format& format_of(DType dtype) { return kFormats[static_cast<size_t>(dtype)]; }

template <typename T>
T element(const std::byte* data, std::int64_t index) {
  T value;
  std::memcpy(&value, data + (static_cast<size_t>(index) * sizeof(T)), sizeof(T));
  return value;
}

double from_float16(std::uint32_t bits) {
  const std::uint32_t exponent = (bits >> 10U) & 0x1FU;
  const std::uint32_t fraction = bits & 0x3FFU;
  double magnitude = 0;
  if (exponent == 0) {
    magnitude = fraction * 0x1p-24;
  } else if (exponent == 0x1F) {
    magnitude = fraction == 0 ? std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
  } else {
    magnitude = std::bit_cast<float>(((exponent + 127 - 15) << 23U) | (fraction << 13U));
  }
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

}  // namespace

size_t size_of(DType dtype) { return format_of(dtype).size; }

bool is_floating(DType dtype) { return format_of(dtype).digits > 0; }

double unit_roundoff(DType dtype) { return is_floating(dtype) ? std::ldexp(1.0, -format_of(dtype).digits) : 0.0; }

std::string_view name_of(DType dtype) { return format_of(dtype).name; }

std::string_view code_of(DType dtype) { return format_of(dtype).code; }

DType dtype_from_code(std::string_view code) {
  for (size_t i = 0; i < kFormats.size(); ++i) {
    if (kFormats[i].code == code) {
      return static_cast<DType>(i);
    }
  }
  std::string choices;
  for (const Format& format : kFormats) {
    choices += choices.empty() ? "" : ", ";
    choices += format.code;
  }
  throw Error(fmt::format("unknown dtype \"{}\"; expected one of {}", code.substr(0, 40), choices));
}

double load(DType dtype, const std::byte* data, std::int64_t index) {
  switch (dtype) {
    case DType::kF64:
      return element<double>(data, index);
    case DType::kF32:
      return element<float>(data, index);
    case DType::kF16:
      return from_float16(element<std::uint16_t>(data, index));
    case DType::kBF16:
      return std::bit_cast<float>(std::uint32_t{element<std::uint16_t>(data, index)} << 16U);
    case DType::kI64:
      return static_cast<double>(element<std::int64_t>(data, index));
    case DType::kI32:
      return element<std::int32_t>(data, index);
    case DType::kI16:
      return element<std::int16_t>(data, index);
    case DType::kI8:
      return element<std::int8_t>(data, index);
    case DType::kU8:
      return element<std::uint8_t>(data, index);
    case DType::kBool:
      break;
  }
  return element<std::uint8_t>(data, index) != 0 ? 1.0 : 0.0;
}

bool representable(DType dtype, double value) {
  if (!is_floating(dtype)) {
    return false;
  }
  if (!std::isfinite(value) || value == 0) {
    return true;
  }
  const Format& format = format_of(dtype);
  int exponent = 0;
  std::frexp(value, &exponent);
  // Subnormal numbers keep the spacing of the smallest normal ones.
  const double units = std::ldexp(value, format.digits - std::max(exponent, format.min_exponent));
  return exponent <= format.max_exponent && units == std::trunc(units);
}

}  // namespace rankwise
