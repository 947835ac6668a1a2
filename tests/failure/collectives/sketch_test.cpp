#include "failure/collectives/sketch.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "failure/collectives/signed_sums.hpp"

namespace rankwise::failure {
namespace {

using tensor::DType;
constexpr std::int64_t kCount = 1000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T>
Sketch sketch_of(tensor::DType dtype, const std::vector<T>& values, std::int64_t piece = kCount) {
  Sketcher sketcher(dtype, std::ssize(values));
  for (std::int64_t i = 0; i < std::ssize(values); i += piece) {
    sketcher.add(reinterpret_cast<const std::byte*>(&values[i]), std::min(piece, std::ssize(values) - i));
  }
  return sketcher.sketch();
}

template <typename T>
bool passes(Reduction reduction, tensor::DType dtype, const std::vector<std::vector<T>>& terms,
            const std::vector<T>& result) {
  std::vector<Sketch> sketches(terms.size());
  std::ranges::transform(terms, sketches.begin(), [&](const auto& term) { return sketch_of(dtype, term); });
  return may_be_reduction(reduction, sketches, sketch_of(dtype, result, 77), std::ssize(result));
}

template <typename T>
std::vector<std::vector<T>> random_terms(size_t ranks, double scale, double mean = 0) {
  std::mt19937 random(ranks);
  std::normal_distribution<double> normal(mean);
  std::vector terms(ranks, std::vector<T>(kCount));
  for (auto& term : terms) {
    std::ranges::generate(term, [&] { return static_cast<T>(normal(random) * scale); });
  }
  return terms;
}

template <typename T, typename Combine>
std::vector<T> fold(const std::vector<std::vector<T>>& terms, Combine combine) {
  std::vector<T> result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::ranges::transform(result, terms[i], result.begin(), [&](T a, T b) { return static_cast<T>(combine(a, b)); });
  }
  return result;
}

TEST(Sketch, PassesRoundedSumsAtEveryScale) {
  for (const size_t ranks : {1, 2, 7, 64}) {
    for (const double scale : {1e-43, 1e-20, 1.0, 1e38 / 4}) {
      const auto terms = random_terms<float>(ranks, scale, 0.5);
      EXPECT_TRUE(passes(Reduction::kSum, DType::kF32, terms, fold(terms, std::plus()))) << ranks << " " << scale;
    }
    for (const double scale : {1e-320, 1e-160, 1.0, 1e160}) {
      const auto terms = random_terms<double>(ranks, scale, 0.5);
      EXPECT_TRUE(passes(Reduction::kSum, DType::kF64, terms, fold(terms, std::plus()))) << ranks << " " << scale;
    }
  }
}

TEST(Sketch, PassesABfloat16SumThatLosesEverySmallTerm) {
  const auto filled = [](float value) {
    return std::vector(kCount, static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16U));
  };
  std::vector terms(16, filled(1));
  terms[0] = filled(256);
  EXPECT_TRUE(passes(Reduction::kSum, DType::kBF16, terms, filled(256)));
  EXPECT_FALSE(passes(Reduction::kSum, DType::kBF16, terms, filled(128)));
}

TEST(Sketch, CatchesOneWrongElementAndTwoSwappedOnes) {
  const auto terms = random_terms<float>(4, 1);
  const std::vector<float> sum = fold(terms, std::plus());
  for (const float error : {0.01F, kInfinity, std::nanf("")}) {
    std::vector<float> wrong = sum;
    wrong[501] += error;
    EXPECT_FALSE(passes(Reduction::kSum, DType::kF32, terms, wrong)) << error;
  }
  std::vector<float> swapped = sum;
  std::swap_ranges(&swapped[10], &swapped[20], &swapped[20]);
  EXPECT_FALSE(passes(Reduction::kSum, DType::kF32, terms, swapped));
}

TEST(Sketch, TellsTheReductionsApart) {
  const auto terms = random_terms<float>(3, 1);
  std::vector<float> average = fold(terms, std::plus());
  std::ranges::for_each(average, [](float& value) { value *= 1.0F / 3; });
  const std::vector<std::pair<Reduction, std::vector<float>>> results{
      {Reduction::kSum, fold(terms, std::plus())},
      {Reduction::kAvg, average},
      {Reduction::kProduct, fold(terms, std::multiplies())},
      {Reduction::kMin, fold(terms, std::ranges::min)},
      {Reduction::kMax, fold(terms, std::ranges::max)}};
  for (const auto& [made, result] : results) {
    for (const auto& [asked, unused] : results) {
      EXPECT_EQ(passes(asked, DType::kF32, terms, result), asked == made) << name_of(asked) << " " << name_of(made);
    }
    EXPECT_TRUE(passes(Reduction::kPremulSum, DType::kF32, terms, result));
  }
}

TEST(Sketch, ChecksIntegersExactlyAsTheyWrap) {
  const auto terms = random_terms<std::int16_t>(5, 7000);
  const std::vector<std::pair<Reduction, std::vector<std::int16_t>>> results{
      {Reduction::kSum, fold(terms, std::plus())},      {Reduction::kProduct, fold(terms, std::multiplies())},
      {Reduction::kMin, fold(terms, std::ranges::min)}, {Reduction::kMax, fold(terms, std::ranges::max)},
      {Reduction::kAnd, fold(terms, std::bit_and())},   {Reduction::kOr, fold(terms, std::bit_or())},
      {Reduction::kXor, fold(terms, std::bit_xor())}};
  for (const auto& [made, result] : results) {
    for (const auto& [asked, unused] : results) {
      EXPECT_EQ(passes(asked, DType::kI16, terms, result), asked == made) << name_of(asked) << " " << name_of(made);
    }
    EXPECT_TRUE(passes(Reduction::kAvg, DType::kI16, terms, result));
  }
  for (const int bit : {0, 15}) {
    std::vector<std::int16_t> wrong = results[0].second;
    wrong[501] = static_cast<std::int16_t>(wrong[501] ^ (1 << bit));
    EXPECT_FALSE(passes(Reduction::kSum, DType::kI16, terms, wrong)) << bit;
  }
}

TEST(Sketch, PassesWhatItCannotDecide) {
  EXPECT_TRUE(passes<float>(Reduction::kSum, DType::kF32, {{kInfinity, 1}, {-kInfinity, 1}}, {std::nanf(""), 2}));
  EXPECT_TRUE(passes<float>(Reduction::kMax, DType::kF32, {{std::nanf("")}, {1}}, {1}));
  EXPECT_TRUE(passes<float>(Reduction::kProduct, DType::kF32, {{1e-30F}, {1e-30F}, {1e30F}}, {0}));
  // In float16: 65504 + 65504 - 65504 is infinite in this order.
  EXPECT_TRUE(passes<std::uint16_t>(Reduction::kSum, DType::kF16, {{0x7BFF}, {0x7BFF}, {0xFBFF}}, {0x7C00}));
  EXPECT_TRUE(passes<std::uint8_t>(Reduction::kSum, DType::kBool, {{1, 1}, {1, 1}}, {1, 2}));
}

TEST(Sketch, HasANanNormOnlyForANan) {
  EXPECT_TRUE(std::isnan(sketch_of<std::uint16_t>(DType::kF16, {0x3C00, 0x7E00}).norm));
  EXPECT_EQ(sketch_of<std::uint16_t>(DType::kF16, {0xFC00, 0x7C00}).norm, kInfinity);
}

// Stored call logs hold sums with these signs.
TEST(Sketch, TakesEachSignFromItsOwnRandomBit) {
  const float one = 1;
  for (std::int64_t position = 0; position < kCount; ++position) {
    std::array<double, 5> totals{};
    add_signed_sums(DType::kF32, reinterpret_cast<const std::byte*>(&one), position, 1, totals);
    const std::uint64_t word = splitmix64((position / 128 * 8) + (position % 8));
    const std::int64_t row = position % 128 / 8;
    for (int k = 0; k < 4; ++k) {
      ASSERT_EQ(totals[k], (word << ((4 * row) + k)) >> 63U == 1 ? -1 : 1) << position << " " << k;
    }
  }
}

TEST(Sketch, IsTheSameOnEveryInstructionSetAndInAnyPieces) {
  std::vector<float> whole_numbers(kCount);
  std::iota(whole_numbers.begin(), whole_numbers.end(), 0.0F);
  const Sketch expected = sketch_of(DType::kF32, whole_numbers);
  EXPECT_DOUBLE_EQ(expected.norm, std::sqrt(999.0 * 1000 * 1999 / 6));
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(sketch_of(DType::kF32, whole_numbers, 131).sums, expected.sums) << hwy::TargetName(target);
    EXPECT_EQ(sketch_of(DType::kF32, whole_numbers, 1).samples, expected.samples);
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace rankwise::failure
