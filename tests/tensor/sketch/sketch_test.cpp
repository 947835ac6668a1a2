#include "tensor/sketch/sketch.hpp"

#include <gtest/gtest.h>

#include <numeric>

#include "base/error.hpp"
#include "tensor/compare/processor.hpp"
#include "tensor/sketch/checksum.hpp"
#include "tensor/sketch/sketch_distance.hpp"
#include "tensor/sketch/sketch_kernel.hpp"
#include "tensor/tensors.hpp"

namespace rankwise::tensor {
namespace {

Sketch sketch_of_values(const Values& values, const SketchFrame& frame, DType dtype = DType::kF32) {
  const std::vector<std::byte> bytes = encode(dtype, values);
  return sketch_of({dtype, {std::ssize(values)}, bytes.data()}, frame);
}

void expect_equal_lines(const ByAxis<std::vector<LineSums>>& got, const ByAxis<std::vector<LineSums>>& expected,
                        double tolerance) {
  for (const Axis axis : kAxes) {
    ASSERT_EQ(got[axis].size(), expected[axis].size());
    for (size_t line = 0; line < got[axis].size(); ++line) {
      ASSERT_EQ(got[axis][line].digest, expected[axis][line].digest) << line;
      ASSERT_EQ(got[axis][line].non_finite, expected[axis][line].non_finite) << line;
      for (int sum = 0; sum < kSketchSums; ++sum) {
        ASSERT_NEAR(got[axis][line].sums[sum], expected[axis][line].sums[sum], tolerance) << line;
      }
    }
  }
}

using SketchKernels = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, SketchKernels, OnEveryTarget::targets(), OnEveryTarget::name);

TEST_P(SketchKernels, AgreeWithAScalarLoopForAnyRowsAndColumns) {
  const std::vector<std::int64_t> rows{3, 4, 5, 6, 7, 11, 15, 19, 23, 24, 100, 101, 102, 103, 104, 105, 106, 107, 108};
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    std::vector<std::byte> bytes = encode(dtype, normal(std::ssize(rows) * 150, 1));
    bytes.insert(bytes.begin(), std::byte{});
    for (const auto& [first, columns] : {std::pair{0, 128}, {7, 149}, {2, 16}, {1, 3}}) {
      const SketchTile tile{dtype, bytes.data() + 1, 150, rows, first, columns};
      expect_equal_lines(sketch_tile(tile), sketch_tile_scalar(tile), dtype == DType::kF32 ? 1e-11 : 1e-5);
    }
  }
}

TEST_P(SketchKernels, CountWhatIsNotFiniteAndSumTheRest) {
  for (const DType dtype : {DType::kF64, DType::kF32, DType::kBF16}) {
    Values values = normal(40L * 70, 1);
    values[5] = values[70] = values[(39 * 70) + 69] = 0;
    const Sketch finite = sketch_of_values(values, SketchFrame::of({40, 70}, 1), dtype);
    values[5] = NAN, values[70] = HUGE_VAL, values[(39 * 70) + 69] = -HUGE_VAL;
    const Sketch sketch = sketch_of_values(values, finite.frame, dtype);
    EXPECT_EQ(sketch.non_finite(), (std::array<std::int64_t, 3>{1, 1, 1}));
    EXPECT_EQ(sketch.lines.columns[69].non_finite[2], 1);
    EXPECT_NEAR(sketch.lines.rows[0].sums[1], finite.lines.rows[0].sums[1], 1e-5);
  }
}

TEST_P(SketchKernels, AChecksumChangesWithEveryBitAndIsTheSameOnEveryProcessor) {
  std::vector<std::uint32_t> words(301);
  std::iota(words.begin(), words.end(), 0x3F800000U);
  const TensorView view{DType::kF32, {301}, bytes_of(words)};
  const Checksum before = checksum_of(view);
  EXPECT_EQ(before.digest, 6086590409294510389U);
  EXPECT_EQ(before.worst, Finiteness::kFinite);
  for (size_t bit = 0; bit < words.size() * 32; ++bit) {
    words[bit / 32] ^= 1U << (bit % 32);
    ASSERT_NE(checksum_of(view).digest, before.digest) << bit;
    words[bit / 32] ^= 1U << (bit % 32);
  }
  for (const DType dtype : {DType::kF64, DType::kF32, DType::kBF16}) {
    for (const auto& [value, worst] : {std::pair{-HUGE_VAL, Finiteness::kInfinite}, {NAN, Finiteness::kNaN}}) {
      for (const size_t at : {0, 300}) {
        Values values(301, 1);
        values[at] = value;
        EXPECT_EQ(checksum_of({dtype, {301}, encode(dtype, values).data()}).worst, worst);
      }
    }
  }
}

// Stored sketches are only comparable while these hold.
TEST(Sketch, TheKeysAreThoseOfTheFormat) {
  EXPECT_EQ(SketchKey::of(0).weight, -1.22998046875);
  EXPECT_EQ(SketchKey::of(0).multiplier, 0xE220A839U);
  EXPECT_EQ(SketchKey::of(1'000'003).weight, -1.0919189453125);
}

TEST(Sketch, DoesNotDependOnTheThreads) {
  const Values values = normal(520L * 4200, 1);
  const SketchFrame frame = SketchFrame::of({520, 4200}, 1);
  const Sketch spread = sketch_of_values(values, frame);
  on_one_cpu([&] {
    EXPECT_TRUE(std::ranges::equal(sketch_of_values(values, frame).lines.columns, spread.lines.columns, {},
                                   &LineSums::sums, &LineSums::sums));
  });
}

TEST(Sketch, IsRefusedForIntegersOrAnotherSize) {
  EXPECT_THROW(sketch_of_values(Values(6), SketchFrame::of({2, 3}, 1), DType::kI64), base::Error);
  EXPECT_THROW(sketch_of_values(Values(5), SketchFrame::of({2, 3}, 1)), base::Error);
}

class SketchDistance : public testing::Test {
 protected:
  static constexpr std::int64_t kSide = 96;

  /// The sketch of a rectangle of `values`, as a part of the expected tensor's.
  SketchPart block(const Values& values, ByAxis<std::int64_t> first, ByAxis<std::int64_t> size, bool is_declared) {
    SketchFrame frame = SketchFrame::of({size.rows, size.columns}, 1);
    Values own;
    std::vector<Span> spans;
    for (std::int64_t row = 0; row < size.rows; ++row) {
      spans.push_back({row * size.columns, ((first.rows + row) * kSide) + first.columns, size.columns});
      std::copy_n(values.begin() + spans.back().expected, size.columns, std::back_inserter(own));
    }
    for (const Axis axis : kAxes) {
      std::ranges::for_each(frame.indices[axis], [&](std::int64_t& index) { index += is_declared ? first[axis] : 0; });
    }
    return part_of(sketch_of_values(own, frame), expected_, spans);
  }
  Distance of_whole(const Values& values) {
    return distance(block(values, {0, 0}, {kSide, kSide}, false), expected_).value();
  }

  Values values_ = changed(normal(kSide * kSide, 1), [](double value, std::int64_t) { return float(value); });
  Sketch expected_ = sketch_of_values(values_, SketchFrame::of({kSide, kSide}, 1));
};

TEST_F(SketchDistance, EstimatesAnErrorOfAnyShape) {
  const auto error_at = [&](const auto& is_wrong) {
    return changed(values_, [&](double value, std::int64_t i) { return value + (is_wrong(i) ? 1e-3 : 0); });
  };
  for (const Values& actual : {with_noise(values_, 1e-5), error_at([](std::int64_t i) { return i == 777; }),
                               error_at([](std::int64_t i) { return i % kSide == 5; }),
                               error_at([](std::int64_t i) { return i / kSide == 5; })}) {
    const std::vector<std::byte> got = encode(DType::kF32, actual);
    const std::vector<std::byte> wanted = encode(DType::kF32, values_);
    const Distance exact =
        distance({DType::kF32, {kSide, kSide}, got.data()}, {DType::kF32, {kSide, kSide}, wanted.data()});
    const Distance estimate = of_whole(actual);
    EXPECT_NEAR(std::log2(estimate.error2 / exact.error2), 0, 1);
    EXPECT_NEAR(estimate.expected2 / exact.expected2, 1, 0.2);
    EXPECT_EQ(estimate.count, kSide * kSide);
  }
}

TEST_F(SketchDistance, GivesAFactorExactly) {
  const Distance got = of_whole(changed(values_, [](double value, std::int64_t) { return value * 0.5; }));
  EXPECT_NEAR(got.drift / got.expected2, -0.5, 1e-12);
  EXPECT_NEAR(got.error2 / got.expected2, 0.25, 1e-12);
}

TEST_F(SketchDistance, TellsEqualBitsFromALastBitAndFromTheSignOfZero) {
  EXPECT_TRUE(of_whole(values_).same_bits);
  Values other = values_;
  other[1234] = std::nextafter(static_cast<float>(other[1234]), 9.0F);
  EXPECT_FALSE(of_whole(other).same_bits);
  other = values_;
  values_[5] = 0.0, other[5] = -0.0;
  expected_ = sketch_of_values(values_, expected_.frame);
  EXPECT_FALSE(of_whole(other).same_bits);
}

TEST_F(SketchDistance, CountsANaNThatOnlyOneSideHas) {
  Values other = values_;
  other[100] = NAN;
  EXPECT_EQ(of_whole(other).non_finite, 1);
}

TEST_F(SketchDistance, WholeRowsOrColumnsNeedNoDeclaredPlace) {
  EXPECT_TRUE(distance(block(values_, {33, 0}, {40, kSide}, false), expected_).value().same_bits);
  EXPECT_TRUE(distance(block(values_, {0, 33}, {kSide, 40}, false), expected_).value().same_bits);
  EXPECT_FALSE(distance(block(values_, {48, 48}, {48, 48}, false), expected_));
}

TEST_F(SketchDistance, AnErrorInAMeshFallsToTheBlockThatHasIt) {
  Values wrong = values_;
  wrong[(60 * kSide) + 7] += 1;
  std::vector<SketchPart> blocks;
  for (const ByAxis<std::int64_t> first : {ByAxis<std::int64_t>{0, 0}, {0, 48}, {48, 0}, {48, 48}}) {
    blocks.push_back(block(wrong, first, {48, 48}, true));
  }
  const std::vector<const SketchPart*> parts{blocks.data(), &blocks[1], &blocks[2], &blocks[3]};
  const std::vector<Distance> shares = shared_distances(parts, expected_).value();
  EXPECT_NEAR(shares[2].error2, 1, 0.6);
  EXPECT_LT(shares[0].error2 + shares[1].error2 + shares[3].error2, 1e-9);
  const ByAxis<std::vector<double>> errors = line_errors(parts, expected_);
  EXPECT_EQ(std::ranges::max_element(errors.rows) - errors.rows.begin(), 60);
  EXPECT_EQ(std::ranges::max_element(errors.columns) - errors.columns.begin(), 7);
  EXPECT_FALSE(shared_distances(std::span(parts).first(1), expected_));
}

}  // namespace
}  // namespace rankwise::tensor
