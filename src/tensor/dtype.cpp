#include "tensor/dtype.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "base/error.hpp"

namespace rankwise::tensor {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct DTypeInfo {
  std::string_view name;
  std::string_view code;
  size_t size = 0;
  int digits = 0;  ///< Bits of the significand, the implicit one included. Zero for integer and complex dtypes.
  /// The range of normal numbers, as std::frexp counts exponents.
  int min_exponent = 0;
  int max_exponent = 0;
  std::optional<DType> part{};  ///< For a complex dtype only.
};

// In the order of DType.
constexpr std::array<DTypeInfo, 21> kDTypeInfos{{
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
    {"uint16", "U16", 2},
    {"uint32", "U32", 4},
    {"uint64", "U64", 8},
    {"float8_e4m3fn", "F8_E4M3", 1, 4, -5, 9},
    {"float8_e5m2", "F8_E5M2", 1, 3, -13, 16},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1, 4, -6, 8},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1, 3, -14, 16},
    {"float8_e8m0fnu", "F8_E8M0", 1, 1, -126, 128},
    {.name = "complex32", .code = "C32", .size = 4, .part = DType::kF16},
    {.name = "complex64", .code = "C64", .size = 8, .part = DType::kF32},
    {.name = "complex128", .code = "C128", .size = 16, .part = DType::kF64},
}};

const DTypeInfo& info_of(DType dtype) { return kDTypeInfos[static_cast<size_t>(dtype)]; }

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
    magnitude = fraction == 0 ? std::numeric_limits<double>::infinity() : kNaN;
  } else {
    magnitude = std::bit_cast<float>(((exponent + 127 - 15) << 23U) | (fraction << 13U));
  }
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

// Decodes the signed float8 formats that have no infinity. The caller has already handled NaN.
double from_float8(DType dtype, std::uint32_t bits) {
  const DTypeInfo& info = info_of(dtype);
  const std::uint32_t implicit = 1U << (info.digits - 1);
  const auto exponent = static_cast<int>((bits & 0x7FU) / implicit);
  const std::uint32_t significand = (bits % implicit) + (exponent == 0 ? 0 : implicit);
  const double magnitude = std::ldexp(significand, std::max(exponent, 1) - 1 + info.min_exponent - info.digits);
  return (bits & 0x80U) != 0 ? -magnitude : magnitude;
}

/// `value` in units in the last place (ulps) of `info`, and the exponent of one ulp.
std::pair<double, int> in_ulps(const DTypeInfo& info, double value) {
  int exponent = 0;
  std::frexp(value, &exponent);
  // Subnormal numbers keep the spacing of the smallest normal ones.
  const int spacing = std::max(exponent, info.min_exponent) - info.digits;
  return {std::ldexp(value, -spacing), spacing};
}

}  // namespace

size_t size_of(DType dtype) { return info_of(dtype).size; }

bool is_floating(DType dtype) { return info_of(dtype).digits > 0; }

bool is_complex(DType dtype) { return part_of(dtype) != dtype; }

DType part_of(DType dtype) { return info_of(dtype).part.value_or(dtype); }

double unit_roundoff(DType dtype) {
  const int digits = info_of(part_of(dtype)).digits;
  return digits > 0 ? std::ldexp(1.0, -digits) : 0.0;
}

std::string_view name_of(DType dtype) { return info_of(dtype).name; }

std::string_view code_of(DType dtype) { return info_of(dtype).code; }

DType dtype_from_code(std::string_view code) {
  if (const auto* found = std::ranges::find(kDTypeInfos, code, &DTypeInfo::code); found != kDTypeInfos.end()) {
    return static_cast<DType>(found - kDTypeInfos.begin());
  }
  std::string choices;
  for (const DTypeInfo& info : kDTypeInfos) {
    choices.append(choices.empty() ? "" : ", ").append(info.code);
  }
  throw base::Error(fmt::format("unknown dtype \"{}\"; expected one of {}", code.substr(0, 40), choices));
}

double load(DType dtype, const std::byte* data, std::int64_t index) {
  const std::uint32_t byte = element<std::uint8_t>(data, index);  // Meaningful for one-byte dtypes only.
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
      return byte;
    case DType::kU16:
      return element<std::uint16_t>(data, index);
    case DType::kU32:
      return element<std::uint32_t>(data, index);
    case DType::kU64:
      return static_cast<double>(element<std::uint64_t>(data, index));
    case DType::kC32:
    case DType::kC64:
    case DType::kC128:
      return load(part_of(dtype), data, 2 * index);
    case DType::kF8E4M3:
      return (byte & 0x7FU) == 0x7F ? kNaN : from_float8(dtype, byte);
    case DType::kF8E5M2:
      return from_float16(byte << 8U);
    case DType::kF8E4M3FNUZ:
    case DType::kF8E5M2FNUZ:
      return byte == 0x80 ? kNaN : from_float8(dtype, byte);
    case DType::kF8E8M0:
      return byte == 0xFF ? kNaN : std::ldexp(1.0, static_cast<int>(byte) - 127);
    default:
      return byte != 0 ? 1.0 : 0.0;
  }
}

Value load_exact(DType dtype, const std::byte* data, std::int64_t index) {
  static_assert(std::numeric_limits<long double>::digits >= 64, "every 64-bit integer must be exact");
  if (dtype == DType::kI64) {
    return static_cast<long double>(element<std::int64_t>(data, index));
  }
  if (dtype == DType::kU64) {
    return static_cast<long double>(element<std::uint64_t>(data, index));
  }
  return {load(dtype, data, index), is_complex(dtype) ? load(part_of(dtype), data, (2 * index) + 1) : 0.0};
}

double round_to(DType dtype, double value) {
  if (dtype == DType::kF64) {
    return value;
  }
  const double single = static_cast<float>(value);
  if (dtype == DType::kF32 || !std::isfinite(single)) {
    return single;
  }
  const DTypeInfo& info = info_of(dtype);
  const auto [ulps, spacing] = in_ulps(info, single);
  const double nearest = std::ldexp(std::nearbyint(ulps), spacing);
  const bool overflows = std::abs(nearest) >= std::ldexp(1.0, info.max_exponent);
  return overflows ? std::copysign(std::numeric_limits<double>::infinity(), nearest) : nearest;
}

bool representable(DType dtype, double value) {
  if (!is_floating(dtype)) {
    return false;
  }
  if (!std::isfinite(value) || value == 0) {
    return true;
  }
  const DTypeInfo& info = info_of(dtype);
  const auto [ulps, spacing] = in_ulps(info, value);
  return spacing + info.digits <= info.max_exponent && ulps == std::trunc(ulps);
}

}  // namespace rankwise::tensor
