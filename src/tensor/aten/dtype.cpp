#include "tensor/aten/dtype.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace rankwise::tensor {
namespace {

using DTypePair = std::pair<c10::ScalarType, DType>;
constexpr std::array<DTypePair, 21> kDTypes{{
    {c10::kFloat, DType::kF32},
    {c10::kBFloat16, DType::kBF16},
    {c10::kHalf, DType::kF16},
    {c10::kDouble, DType::kF64},
    {c10::kLong, DType::kI64},
    {c10::kInt, DType::kI32},
    {c10::kShort, DType::kI16},
    {c10::kChar, DType::kI8},
    {c10::kByte, DType::kU8},
    {c10::kBool, DType::kBool},
    {c10::kUInt16, DType::kU16},
    {c10::kUInt32, DType::kU32},
    {c10::kUInt64, DType::kU64},
    {c10::kFloat8_e4m3fn, DType::kF8E4M3},
    {c10::kFloat8_e5m2, DType::kF8E5M2},
    {c10::kFloat8_e4m3fnuz, DType::kF8E4M3FNUZ},
    {c10::kFloat8_e5m2fnuz, DType::kF8E5M2FNUZ},
    {c10::kFloat8_e8m0fnu, DType::kF8E8M0},
    {c10::kComplexHalf, DType::kC32},
    {c10::kComplexFloat, DType::kC64},
    {c10::kComplexDouble, DType::kC128},
}};

}  // namespace

std::optional<DType> dtype_of(c10::ScalarType type) {
  const auto* found = std::ranges::find(kDTypes, type, &DTypePair::first);
  return found == kDTypes.end() ? std::nullopt : std::optional(found->second);
}

c10::ScalarType scalar_type_of(DType dtype) { return std::ranges::find(kDTypes, dtype, &DTypePair::second)->first; }

}  // namespace rankwise::tensor
