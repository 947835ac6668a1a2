#include "check/record/perturb.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace rankwise::check {
namespace {

std::vector<float> moved(std::vector<float> values, tensor::DType precision, std::uint64_t seed, int units) {
  perturb(reinterpret_cast<std::byte*>(values.data()), std::ssize(values), tensor::DType::kF32, precision, seed, units);
  return values;
}

TEST(Perturb, MovesAboutHalfOfTheValuesToEachNeighbour) {
  const auto values = moved(std::vector<float>(1000, -1.5F), tensor::DType::kF32, 1, 1);
  const auto up = std::ranges::count(values, std::nextafter(-1.5F, 0.0F));
  EXPECT_EQ(up + std::ranges::count(values, std::nextafter(-1.5F, -2.0F)), 1000);
  EXPECT_NEAR(static_cast<double>(up), 500, 60);
}

TEST(Perturb, TakesItsUnitFromThePrecisionOfTheComputation) {
  for (const float value : moved(std::vector<float>(50, 1.5F), tensor::DType::kBF16, 2, 1)) {
    EXPECT_EQ(std::abs(value - 1.5F), 1.0F / 128);
  }
}

TEST(Perturb, NegativeUnitsReverseEveryMoveAndAnotherSeedDoesNot) {
  const std::vector<float> start(200, 1.5F);
  const auto forth = moved(start, tensor::DType::kF32, 3, 16);
  const auto back = moved(start, tensor::DType::kF32, 3, -16);
  for (size_t i = 0; i < start.size(); ++i) {
    EXPECT_EQ(forth[i] - 1.5F, 1.5F - back[i]);
  }
  EXPECT_NE(moved(start, tensor::DType::kF32, 4, 16), forth);
}

TEST(Perturb, MakesNoInfinityAndLeavesZerosAndMasks) {
  using Limits = std::numeric_limits<float>;
  for (const int units : {1, -1}) {
    const auto values =
        moved({0, -Limits::infinity(), Limits::quiet_NaN(), Limits::lowest()}, tensor::DType::kBF16, 5, units);
    EXPECT_EQ(values[0], 0);
    EXPECT_EQ(values[1], -Limits::infinity());
    EXPECT_TRUE(std::isnan(values[2]));
    EXPECT_TRUE(std::isfinite(values[3]) && values[3] < 0);
  }
}

TEST(Perturb, StepsSixteenBitValuesByOne) {
  std::vector<std::uint16_t> bits(50, 0x3FC0);
  perturb(reinterpret_cast<std::byte*>(bits.data()), 50, tensor::DType::kBF16, tensor::DType::kF32, 6, 1);
  EXPECT_EQ(std::ranges::count(bits, 0x3FBF) + std::ranges::count(bits, 0x3FC1), 50);
}

}  // namespace
}  // namespace rankwise::check
