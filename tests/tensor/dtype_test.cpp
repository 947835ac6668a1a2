#include "tensor/dtype.hpp"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>

#include "base/error.hpp"

namespace rankwise::tensor {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();

template <typename T>
double load_unaligned(DType dtype, T value) {
  alignas(8) std::array<std::byte, 24> bytes{};
  std::memcpy(&bytes[1 + sizeof(T)], &value, sizeof(T));
  return load(dtype, &bytes[1], 1);
}

TEST(DType, CodesNamesAndSizesAreThoseOfSafetensorsAndPyTorch) {
  for (const auto& [dtype, code, name, size, roundoff] : {std::tuple{DType::kF64, "F64", "float64", size_t{8}, 0x1p-53},
                                                          {DType::kF32, "F32", "float32", 4, 0x1p-24},
                                                          {DType::kF16, "F16", "float16", 2, 0x1p-11},
                                                          {DType::kBF16, "BF16", "bfloat16", 2, 0x1p-8},
                                                          {DType::kI64, "I64", "int64", 8, 0},
                                                          {DType::kI32, "I32", "int32", 4, 0},
                                                          {DType::kI16, "I16", "int16", 2, 0},
                                                          {DType::kI8, "I8", "int8", 1, 0},
                                                          {DType::kU8, "U8", "uint8", 1, 0},
                                                          {DType::kBool, "BOOL", "bool", 1, 0}}) {
    EXPECT_EQ(code_of(dtype), code);
    EXPECT_EQ(dtype_from_code(code), dtype);
    EXPECT_EQ(name_of(dtype), name);
    EXPECT_EQ(size_of(dtype), size);
    EXPECT_EQ(unit_roundoff(dtype), roundoff);
    EXPECT_EQ(is_floating(dtype), roundoff > 0);
  }
}

TEST(DType, AnUnknownCodeIsAnErrorThatListsTheChoices) {
  EXPECT_THAT([] { dtype_from_code("F8"); },
              testing::ThrowsMessage<base::Error>(testing::HasSubstr("\"F8\"; expected one of F64, F32")));
}

TEST(DType, LoadsEveryTypeFromAnUnalignedAddress) {
  EXPECT_EQ(load_unaligned(DType::kF64, 0.1), 0.1);
  EXPECT_EQ(load_unaligned(DType::kF32, -2.5F), -2.5);
  EXPECT_EQ(load_unaligned<std::uint16_t>(DType::kBF16, 0xC049), -3.140625);
  EXPECT_EQ(load_unaligned<std::int64_t>(DType::kI64, -5'000'000'000), -5e9);
  EXPECT_EQ(load_unaligned<std::int32_t>(DType::kI32, -70'000), -70'000);
  EXPECT_EQ(load_unaligned<std::int16_t>(DType::kI16, -300), -300);
  EXPECT_EQ(load_unaligned<std::int8_t>(DType::kI8, -3), -3);
  EXPECT_EQ(load_unaligned<std::uint8_t>(DType::kU8, 200), 200);
  EXPECT_EQ(load_unaligned<std::uint8_t>(DType::kBool, 2), 1);
}

TEST(DType, LoadsTheSpecialValuesOfFloat16) {
  const auto half = [](std::uint16_t bits) { return load_unaligned(DType::kF16, bits); };
  EXPECT_EQ(half(0x3C00), 1);
  EXPECT_EQ(half(0x7BFF), 65504);
  EXPECT_EQ(half(0x0400), 0x1p-14);
  EXPECT_EQ(half(0x8001), -0x1p-24);
  EXPECT_EQ(half(0xFC00), -kInf);
  EXPECT_TRUE(std::isnan(half(0x7E00)));
}

TEST(DType, EveryValueOfASixteenBitTypeIsRepresentableAndNoMidpointIs) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (std::uint16_t bits = 0; std::isfinite(load_unaligned(dtype, bits)); ++bits) {
      const double value = load_unaligned(dtype, bits);
      const double next = load_unaligned(dtype, static_cast<std::uint16_t>(bits + 1));
      ASSERT_TRUE(representable(dtype, -value)) << value;
      ASSERT_TRUE(std::isinf(next) || !representable(dtype, (value + next) / 2)) << value;
    }
  }
}

TEST(DType, ValuesBeyondATypesRangeOrPrecisionAreNotRepresentable) {
  EXPECT_FALSE(representable(DType::kF16, 65536));
  EXPECT_FALSE(representable(DType::kF32, 0x1p128));
  EXPECT_FALSE(representable(DType::kF32, 0x1p-150));
  EXPECT_FALSE(representable(DType::kF32, 0.1));
  EXPECT_TRUE(representable(DType::kF32, 0.1F));
  EXPECT_TRUE(representable(DType::kF64, std::numeric_limits<double>::denorm_min()));
  EXPECT_TRUE(representable(DType::kF16, kInf));
}

}  // namespace
}  // namespace rankwise::tensor
