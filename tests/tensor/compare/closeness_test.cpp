#include "tensor/compare/closeness.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <set>

#include "base/error.hpp"
#include "tensor/compare/block_comparer.hpp"
#include "tensor/compare/processor.hpp"
#include "tensor/tensors.hpp"

namespace rankwise::tensor {
namespace {

constexpr Tolerance kTight{.rtol = 1e-6, .atol = 1e-6};

std::vector<float> ramp(std::int64_t count) {
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(1 + (i % 1021));
  }
  return values;
}

Mismatch mismatch_of(const std::vector<float>& actual, const std::vector<float>& expected, const Shape& shape,
                     const MismatchOptions& options = {}) {
  return find_mismatch(StridedSource({DType::kF32, shape, bytes_of(actual)}),
                       StridedSource({DType::kF32, shape, bytes_of(expected)}), kTight, options);
}

/// Fills a block with random values, each actual one a few ulps from the expected one, so that many lie on a
/// tolerance's boundary. Only with `extreme` are there infinities, NaNs and very small or large magnitudes.
void fill_pairs(DType dtype, bool extreme, std::uint64_t max_ulps, std::mt19937_64& random, Block& block) {
  const size_t width = size_of(dtype);
  const std::uint64_t sign = std::uint64_t{1} << ((8 * width) - 1);
  const std::uint64_t one =
      dtype == DType::kF64 ? sign / 2048 * 1023 : (dtype == DType::kF16 ? 0x3C00 : sign / 256 * 127);
  const std::uint64_t infinity = one + (sign / 2);
  const std::array<std::uint64_t, 8> special{0, 1, sign, infinity, infinity - 1, infinity + 1, sign | infinity, one};
  block.actual.fill(std::byte{0});
  block.expected.fill(std::byte{0});
  for (std::int64_t i = 0; i < block.count; ++i) {
    std::uint64_t expected = (random() & sign) | (one - (random() % (sign / 64)));
    if (extreme && random() % 4 == 0) {
      expected = random() % 2 == 0 ? special[random() % special.size()] : (random() & sign) | (random() % one);
    }
    const std::uint64_t ulps = std::min(random() % (max_ulps + 1), expected & (sign - 1));
    const std::uint64_t actual = extreme && random() % 64 == 0 ? special[random() % 4] : expected - ulps;
    std::memcpy(&block.actual[i * width], &actual, width);
    std::memcpy(&block.expected[i * width], &expected, width);
  }
}

void expect_same(const MaxDifference& simd, const MaxDifference& scalar) {
  EXPECT_TRUE(simd.value == scalar.value || (std::isnan(simd.value) && std::isnan(scalar.value)));
  EXPECT_EQ(simd.index, scalar.index);
}

void expect_same(const Sums& simd, const Sums& scalar) {
  EXPECT_EQ(simd.count, scalar.count);
  if (std::isfinite(scalar.error2 + scalar.expected2)) {
    EXPECT_NEAR(simd.error2, scalar.error2, (1e-4 * scalar.error2) + 1e-30);
    EXPECT_NEAR(simd.expected2, scalar.expected2, (1e-4 * scalar.expected2) + 1e-30);
    EXPECT_NEAR(simd.drift, scalar.drift, (1e-4 * std::sqrt(scalar.error2) * std::sqrt(scalar.expected2)) + 1e-30);
    EXPECT_NEAR(simd.error, scalar.error, (1e-2 * std::sqrt(scalar.error2)) + 1e-30);
  }
}

auto counts_of(const ErrorStats& stats) {
  return std::array{stats.wrong,        stats.actual_zero, stats.expected_zero, stats.actual_nan,
                    stats.expected_nan, stats.both_nan,    stats.infinite};
}

using CloseKernel = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, CloseKernel, OnEveryTarget::targets(), OnEveryTarget::name);

TEST_P(CloseKernel, StatsAndVerdictsAreThoseOfTheScalarLoop) {
  std::mt19937_64 random(1);
  const auto block = std::make_unique<Block>();
  std::array<int, 2> verdicts{};
  for (const DType dtype : {DType::kF64, DType::kF32, DType::kF16, DType::kBF16}) {
    for (int iteration = 0; iteration < 300; ++iteration) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " iteration " + std::to_string(iteration));
      const bool extreme = iteration % 2 == 1;
      const double unit = unit_roundoff(dtype);
      const Tolerance tolerance{.rtol = static_cast<double>(random() % 9) * unit * (iteration % 3 == 0 ? 1 : 1.37),
                                .atol = static_cast<double>(random() % 3) * unit * 0.11,
                                .equal_nan = iteration % 5 == 0};
      block->count = 1 + static_cast<std::int64_t>(random() % (iteration % 7 == 0 ? Block::kCapacity : 40));
      fill_pairs(dtype, extreme, random() % 4, random, *block);
      std::vector<std::uint8_t> simd_flags(block->count, 2);
      std::vector<std::uint8_t> scalar_flags(block->count, 3);
      const BlockComparer comparer(dtype, tolerance);
      const ErrorStats simd = comparer.stats(*block, simd_flags.data());
      const ErrorStats scalar = scalar_stats(dtype, *block, tolerance, scalar_flags.data());

      ASSERT_EQ(simd_flags, scalar_flags);
      ASSERT_EQ(counts_of(simd), counts_of(scalar));
      ASSERT_EQ(comparer.all_close(block->actual.data(), block->expected.data(), block->count), scalar.wrong == 0);
      verdicts[scalar.wrong == 0 ? 0 : 1] += 1;
      expect_same(simd.absolute, scalar.absolute);
      expect_same(simd.relative, scalar.relative);
      expect_same(simd.all, scalar.all);
      expect_same(simd.of_wrong, scalar.of_wrong);
      if (!extreme) {
        EXPECT_EQ(simd.actual_digits, scalar.actual_digits);
        EXPECT_EQ(simd.expected_digits, scalar.expected_digits);
        EXPECT_NEAR(simd.needed_atol, scalar.needed_atol, (1e-6 * scalar.needed_atol) + (6 * unit * tolerance.rtol));
        EXPECT_NEAR(simd.needed_rtol, scalar.needed_rtol, 1e-6 * scalar.needed_rtol);
      }
    }
  }
  EXPECT_THAT(verdicts, testing::Each(testing::Gt(200)));
}

TEST_P(CloseKernel, EveryHalfPrecisionValueGetsTheScalarLoopsVerdict) {
  const auto block = std::make_unique<Block>();
  block->count = Block::kCapacity;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const Tolerance tolerance = default_tolerance(dtype);
    for (std::uint32_t start = 0; start < 65536; start += Block::kCapacity) {
      for (std::uint32_t i = 0; i < Block::kCapacity; ++i) {
        const std::array pair{std::uint16_t(start + i), std::uint16_t(start + i + (i % 5))};
        std::memcpy(&block->expected[2 * i], pair.data(), 2);
        std::memcpy(&block->actual[2 * i], &pair[1], 2);
      }
      std::vector<std::uint8_t> simd(block->count);
      std::vector<std::uint8_t> scalar(block->count);
      BlockComparer(dtype, tolerance).stats(*block, simd.data());
      scalar_stats(dtype, *block, tolerance, scalar.data());
      ASSERT_EQ(simd, scalar) << name_of(dtype) << " from " << start;
    }
  }
}

TEST_P(CloseKernel, OneWrongElementIsFoundAtEveryPosition) {
  const std::vector<float> expected = ramp(70);
  for (std::int64_t i = 0; i < 70; ++i) {
    std::vector<float> actual = expected;
    actual[i] += 0.5F;
    const Mismatch found = mismatch_of(actual, expected, {70});
    ASSERT_EQ(std::tuple(found.wrong, found.first, found.absolute.index, found.changed), std::tuple(1, i, i, false));
  }
}

TEST_P(CloseKernel, TheChecksumSeesChangedSignsAndSwappedElements) {
  const BlockComparer comparer(DType::kF64, {});
  std::vector<double> values(1001, 1.0);
  values[0] = 2;
  std::set<std::uint64_t> sums{comparer.checksum(bytes_of(values), 1001)};
  std::swap(values[0], values[16]);
  sums.insert(comparer.checksum(bytes_of(values), 1001));
  std::transform(values.begin(), values.begin() + 512, values.begin(), std::negate<>());
  sums.insert(comparer.checksum(bytes_of(values), 1001));
  values.back() = 3;
  sums.insert(comparer.checksum(bytes_of(values), 1001));
  EXPECT_EQ(sums.size(), 4U);
}

TEST(Closeness, ATransposedOperandGivesTheFiguresOfAPlainOne) {
  const Shape shape{3, 700, 650};
  const std::vector<float> expected = ramp(numel_of(shape));
  std::vector<float> actual = expected;
  std::vector<float> transposed(actual.size());
  for (std::int64_t i = 0; i < numel_of(shape); ++i) {
    const Shape at = unravel(i, shape);
    actual[i] += at[0] == 1 && at[1] >= 300 && at[2] % 100 == 7 ? 2.0F : 0.0F;
    transposed[(at[2] * 2100) + (at[1] * 3) + at[0]] = actual[i];
  }
  const StridedSource plain({DType::kF32, shape, bytes_of(expected)});
  for (const Mismatch& found :
       {mismatch_of(actual, expected, shape),
        find_mismatch(StridedSource(DType::kF32, shape, {1, 3, 2100}, bytes_of(transposed)), plain, kTight)}) {
    const std::int64_t first = (700 * 650) + (300 * 650) + 7;
    EXPECT_EQ(std::tuple(found.wrong, found.first, found.absolute.index), std::tuple(400 * 7, first, first));
    EXPECT_THAT(found.masks[0].flags, testing::ElementsAre(0, 1, 0));
    EXPECT_EQ(std::pair(found.masks[1].first, found.masks[1].last), std::pair(300L, 699L));
    EXPECT_EQ(std::ranges::count(found.masks[2].flags, 1), 7);
    ASSERT_EQ(found.samples.size(), 256U);
    for (const Element& sample : found.samples) {
      EXPECT_EQ(sample.actual, Value(expected[sample.index] + 2));
    }
  }
}

TEST(Closeness, ALongDimensionHasACoarseMaskWithExactEnds) {
  const std::vector<float> expected = ramp(200000);
  std::vector<float> actual = expected;
  actual[70001] = actual[70002] = actual[199999] = 0;
  const AxisMask mask = mismatch_of(actual, expected, {200000}).masks.at(0);
  EXPECT_EQ(std::tuple(mask.first, mask.last, mask.granularity), std::tuple(70001, 199999, 4));
  EXPECT_EQ(std::ranges::count(mask.flags, 1), 2);
  EXPECT_EQ(mask.flags[70001 / 4], 1);
}

TEST(Closeness, FiguresDoNotDependOnTheNumberOfThreads) {
  const std::vector<float> expected = ramp(3 << 20);
  std::vector<float> actual = expected;
  std::ranges::for_each(actual, [](float& value) { value *= 1.001F; });
  const auto figures = [&] {
    const Mismatch found = mismatch_of(actual, expected, {3 << 20});
    return std::tuple(found.all.error2, found.of_wrong.drift, found.relative.index, found.samples.at(100).index);
  };
  const auto on_all = figures();
  on_one_cpu([&] { EXPECT_EQ(figures(), on_all); });
}

TEST(Closeness, LargeIntegersKeepEveryBit) {
  const std::vector<std::int64_t> actual{INT64_MAX, (1LL << 60) + 1, INT64_MAX};
  const std::vector<std::int64_t> expected{INT64_MAX, 1LL << 60, INT64_MIN};
  const StridedSource first({DType::kI64, {3}, bytes_of(actual)});
  const StridedSource second({DType::kI64, {3}, bytes_of(expected)});
  const Mismatch found = find_mismatch(first, second, {});
  EXPECT_EQ(found.wrong, 2);
  EXPECT_EQ(found.absolute.value, 18446744073709551615.0L);
  EXPECT_EQ(find_mismatch(first, second, {.atol = 0.5}).wrong, 1);  // As PyTorch decides, in float32.
  EXPECT_EQ(find_mismatch(first, second, {.atol = 0.5, .integer_arithmetic = std::nullopt}).wrong, 2);
}

TEST(Closeness, ATensorThatChangesBetweenAnyTwoPassesIsNeverClose) {
  const std::vector<float> correct = ramp(100);
  const std::vector<float> zeros(100);
  const StridedSource expected({DType::kF32, {100}, bytes_of(correct)});
  const auto outcome = [&](const ChangingSource& actual, bool always_reread) {
    const Mismatch found = find_mismatch(actual, expected, kTight, {.always_reread = always_reread});
    return std::tuple(found.wrong, found.changed, found.expected_changed);
  };
  EXPECT_EQ(outcome({{100}, zeros, correct, 1}, false), std::tuple(0, true, false));
  EXPECT_EQ(outcome({{100}, zeros, correct, 2}, false), std::tuple(100, true, false));
  EXPECT_EQ(outcome({{100}, zeros, correct, 3}, false), std::tuple(100, false, false));
  EXPECT_EQ(outcome({{100}, correct, zeros, 1}, true), std::tuple(100, true, false));
  EXPECT_EQ(outcome({{100}, correct, zeros, 2}, true), std::tuple(0, true, false));
  EXPECT_EQ(outcome({{100}, correct, correct, 1}, true), std::tuple(0, false, false));
}

TEST(Closeness, ALargeTensorThatIsOverwrittenAfterItPassedIsNotClose) {
  const std::vector<float> correct = ramp(1 << 20);
  const StridedSource expected({DType::kF32, {1 << 20}, bytes_of(correct)});
  const int sampled_and_tile_reads = 4 + 2;
  const Mismatch found = find_mismatch(
      ChangingSource({1 << 20}, correct, std::vector<float>(1 << 20), sampled_and_tile_reads), expected, kTight);
  EXPECT_EQ(std::tuple(found.wrong, found.actual_changed, found.close()), std::tuple(0, true, false));
}

TEST(Closeness, WhatASourceThrowsOnAnyThreadReachesTheCaller) {
  struct Unreadable : TensorSource {
    Unreadable() : TensorSource(DType::kF32, {1 << 22}, Access::kFile) {}
    const std::byte* read(const Box& /*box*/, std::byte* /*buffer*/) const override { throw base::Error("disk gone"); }
  };
  EXPECT_THAT([] { find_mismatch(Unreadable(), Unreadable(), {}); }, testing::ThrowsMessage<base::Error>("disk gone"));
}

}  // namespace
}  // namespace rankwise::tensor
