#include "runtime/backend/shm/reduce.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace rankwise::runtime {
namespace {

using tensor::DType;

template <typename T>
std::vector<T> reduced(DType dtype, Reduction reduction, const std::vector<std::vector<T>>& leaves,
                       const std::vector<double>& factors = {}) {
  std::vector<const std::byte*> inputs(leaves.size());
  std::ranges::transform(leaves, inputs.begin(),
                         [](const auto& leaf) { return std::as_bytes(std::span(leaf)).data(); });
  std::vector<T> output(leaves[0].size());
  std::vector<T> copy(output.size());
  reduce({dtype, reduction, inputs, factors}, output.size() * sizeof(T), reinterpret_cast<std::byte*>(output.data()),
         reinterpret_cast<std::byte*>(copy.data()));
  EXPECT_EQ(std::memcmp(output.data(), copy.data(), output.size() * sizeof(T)), 0);
  return output;
}

/// Sums level by level, as the manual describes the tree.
float pairwise_sum(std::vector<float> level) {
  while (level.size() > 1) {
    std::vector<float> above;
    for (size_t i = 0; i < level.size(); i += 2) {
      above.push_back(i + 1 < level.size() ? level[i] + level[i + 1] : level[i]);
    }
    level = above;
  }
  return level[0];
}

template <typename T>
double value_at(DType dtype, const std::vector<T>& values, size_t index) {
  return tensor::load(dtype, reinterpret_cast<const std::byte*>(values.data()), static_cast<std::int64_t>(index));
}

// Random bits cover infinities, NaNs and subnormals. The second half keeps to sizes at which the order matters.
template <typename T>
void expect_the_tree(DType dtype, T near_one, T near_mask, T quiet_nan) {
  std::mt19937 random(7);
  for (const size_t count : {1, 2, 3, 4, 5, 6, 7, 8, 9, 17}) {
    std::vector<std::vector<T>> leaves(count, std::vector<T>(1111));
    for (std::vector<T>& leaf : leaves) {
      for (size_t i = 0; i < leaf.size(); ++i) {
        leaf[i] = static_cast<T>(i < leaf.size() / 2 ? random() : near_one ^ (random() & near_mask));
      }
    }
    for (const Reduction reduction : {Reduction::kSum, Reduction::kAverage}) {
      const std::vector<T> output = reduced(dtype, reduction, leaves);
      for (size_t i = 0; i < output.size(); ++i) {
        std::vector<float> column;
        column.reserve(count);
        for (const std::vector<T>& leaf : leaves) {
          column.push_back(static_cast<float>(value_at(dtype, leaf, i)));
        }
        const float divisor = reduction == Reduction::kAverage ? static_cast<float>(count) : 1;
        const double expected = tensor::round_to(dtype, pairwise_sum(column) / divisor);
        const double actual = value_at(dtype, output, i);
        ASSERT_TRUE(std::isnan(expected) ? output[i] == quiet_nan
                                         : actual == expected && std::signbit(actual) == std::signbit(expected))
            << tensor::name_of(dtype) << ", " << count << " leaves, element " << i << ": " << actual << ", not "
            << expected;
      }
    }
  }
}

TEST(Reduce, EveryInstructionSetSumsByTheTreeAndRoundsOnce) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    expect_the_tree<std::uint32_t>(DType::kF32, 0x3C000000, 0x83FFFFFF, 0x7FC00000);
    expect_the_tree<std::uint16_t>(DType::kBF16, 0x3C00, 0x83FF, 0x7FC0);
    expect_the_tree<std::uint16_t>(DType::kF16, 0x2000, 0x9FFF, 0x7E00);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Reduce, EveryFloat16TimesAFactorIsRoundedToNearest) {
  std::vector<std::uint16_t> all(1U << 16U);
  std::iota(all.begin(), all.end(), 0);
  for (const float factor : {1.0F, 0.5F, 1.5F, 0.3333F}) {
    const auto output = reduced<std::uint16_t>(DType::kF16, Reduction::kPremultipliedSum, {all}, {factor});
    for (size_t i = 0; i < all.size(); ++i) {
      const double expected = tensor::round_to(DType::kF16, static_cast<float>(value_at(DType::kF16, all, i)) * factor);
      const double actual = value_at(DType::kF16, output, i);
      ASSERT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected))) << i << " times " << factor;
    }
  }
}

TEST(Reduce, SevenLeavesAreFourAndTwoAndOne) {
  // Adding 1 to 2^24 is lost to rounding, but adding 2 or 3 is not.
  const std::vector<std::vector<float>> leaves{{0x1p24F}, {1}, {1}, {1}, {1}, {1}, {1}};
  EXPECT_EQ(reduced(DType::kF32, Reduction::kSum, leaves)[0], (((0x1p24F + 1) + 2) + 3));
}

TEST(Reduce, IntegersWrapAndAverageTowardZero) {
  using Small = std::vector<std::int8_t>;
  const std::vector<Small> leaves{{127, -7, 16}, {1, 0, 16}};
  EXPECT_EQ(reduced(DType::kI8, Reduction::kSum, leaves), (Small{-128, -7, 32}));
  EXPECT_EQ(reduced(DType::kI8, Reduction::kProduct, leaves), (Small{127, 0, 0}));
  EXPECT_EQ(reduced(DType::kI8, Reduction::kAverage, leaves)[1], -3);
  EXPECT_EQ(reduced(DType::kI8, Reduction::kAverage, std::vector<Small>(256, {0}))[0], 0);
  EXPECT_EQ(reduced<std::uint64_t>(DType::kU64, Reduction::kMax, {{1}, {~0ULL}})[0], ~0ULL);
}

TEST(Reduce, ANanWinsMinAndMaxFromEitherSide) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  for (const Reduction reduction : {Reduction::kMin, Reduction::kMax}) {
    const auto output = reduced<double>(DType::kF64, reduction, {{kNan, 1, 5}, {1, kNan, 5}});
    EXPECT_TRUE(std::isnan(output[0]) && std::isnan(output[1]) && output[2] == 5);
  }
}

#if defined(__x86_64__)
TEST(Reduce, AThreadThatFlushesDenormalsGetsTheSameBits) {
  const unsigned before = _mm_getcsr();
  constexpr unsigned kFlush = 0x8040;
  _mm_setcsr(before | kFlush);
  const auto output = reduced<std::uint32_t>(DType::kF32, Reduction::kSum, {{1}, {2}});
  const unsigned after = _mm_getcsr();
  _mm_setcsr(before);
  EXPECT_EQ(output[0], 3);
  EXPECT_EQ(after & kFlush, kFlush);
}
#endif

}  // namespace
}  // namespace rankwise::runtime
