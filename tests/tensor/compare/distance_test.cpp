#include "tensor/compare/distance.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <random>
#include <tuple>

#include "base/error.hpp"
#include "tensor/compare/processor.hpp"

namespace rankwise::tensor {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

template <typename T>
TensorView view_of(DType dtype, const std::vector<T>& values) {
  return {dtype, {std::ssize(values)}, reinterpret_cast<const std::byte*>(values.data())};
}

/// Random values between 1/8 and 2 in magnitude, at an odd address.
class RandomTensor {
 public:
  RandomTensor(DType dtype, std::int64_t count, unsigned seed)
      : dtype_(dtype), count_(count), bytes_(1 + (static_cast<size_t>(count) * size_of(dtype))) {
    std::minstd_rand random(seed);
    std::uniform_real_distribution<double> magnitude(0.125, 2);
    for (std::int64_t i = 0; i < count; ++i) {
      set(i, i % 3 == 0 ? -magnitude(random) : magnitude(random));
    }
  }

  /// Stores `value`, truncated to the dtype. For float16 it must be zero, normal or not finite.
  void set(std::int64_t index, double value) {
    const auto single = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    std::uint64_t bits = dtype_ == DType::kF64 ? std::bit_cast<std::uint64_t>(value) : single;
    if (dtype_ == DType::kBF16) {
      bits = single >> 16U;
    } else if (dtype_ == DType::kF16) {
      const std::uint32_t exponent = std::clamp((single >> 23U) & 0xFFU, 112U, 143U) - 112;
      bits = ((single >> 16U) & 0x8000U) | (exponent << 10U) | ((single >> 13U) & 0x3FFU);
    }
    std::memcpy(&bytes_[1 + (static_cast<size_t>(index) * size_of(dtype_))], &bits, size_of(dtype_));
  }

  [[nodiscard]] TensorView view() const { return {dtype_, {count_}, &bytes_[1]}; }

 private:
  DType dtype_;
  std::int64_t count_;
  std::vector<std::byte> bytes_;
};

Distance scalar_loop(const TensorView& actual, const TensorView& expected, const std::vector<Span>& spans,
                     std::int64_t row_length) {
  Distance total;
  std::map<std::int64_t, std::pair<double, double>> rows;
  for (const Span& span : spans) {
    total.count += span.count;
    for (std::int64_t i = 0; i < span.count; ++i) {
      const double a = actual.at(span.actual + i);
      const double e = expected.at(span.expected + i);
      if (std::isfinite(a) && std::isfinite(e)) {
        auto& [error2, expected2] = rows[(span.expected + i) / row_length];
        total.row_error2 = std::max(total.row_error2, error2 += (a - e) * (a - e));
        total.row_expected2 = std::max(total.row_expected2, expected2 += e * e);
        total.error2 += (a - e) * (a - e);
        total.expected2 += e * e;
        total.drift += (a - e) * e;
      }
    }
  }
  return total;
}

Distance expect_scalar_sums(const RandomTensor& actual, const RandomTensor& expected, const std::vector<Span>& spans,
                            std::int64_t row_length) {
  SCOPED_TRACE(testing::Message() << name_of(expected.view().dtype) << ", rows of " << row_length);
  const Distance got = distance(actual.view(), expected.view(), spans, row_length);
  const Distance want = scalar_loop(actual.view(), expected.view(), spans, row_length);
  EXPECT_EQ(got.count, want.count);
  for (const auto sum :
       {&Distance::error2, &Distance::expected2, &Distance::drift, &Distance::row_error2, &Distance::row_expected2}) {
    EXPECT_NEAR(got.*sum, want.*sum, 1e-10 * std::abs(want.*sum));
  }
  return got;
}

using DistanceKernels = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, DistanceKernels, OnEveryTarget::targets(), OnEveryTarget::name);

TEST_P(DistanceKernels, AgreesWithAScalarLoopForAnyRowsAndSpans) {
  for (const DType dtype : {DType::kF64, DType::kF32, DType::kF16, DType::kBF16}) {
    const RandomTensor actual(dtype, 7001, 1);
    const RandomTensor expected(dtype, 7001, 2);
    for (const std::int64_t row_length : {1, 3, 8, 31, 32, 100, 2048, 2049, 7001}) {
      expect_scalar_sums(actual, expected, {{0, 0, 7001}}, row_length);
      expect_scalar_sums(actual, expected, {{900, 1, 1}, {5, 2, 20}, {0, 25, 0}, {40, 27, 4500}, {7, 6000, 1001}},
                         row_length);
    }
  }
}

TEST_P(DistanceKernels, CountsNonFiniteElementsAndSumsTheRest) {
  for (const DType dtype : {DType::kF64, DType::kF32, DType::kF16, DType::kBF16}) {
    for (const auto& [value, reference, unequal, in_expected] : {std::tuple{kNaN, kNaN, 0, 1},
                                                                 {kInfinity, kInfinity, 0, 1},
                                                                 {kInfinity, -kInfinity, 1, 1},
                                                                 {kNaN, kInfinity, 1, 1},
                                                                 {1.0, kNaN, 1, 1},
                                                                 {-kInfinity, 1.0, 1, 0}}) {
      RandomTensor actual(dtype, 3300, 1);
      RandomTensor expected(dtype, 3300, 2);
      for (const std::int64_t index : {5, 3299}) {
        actual.set(index, value);
        expected.set(index, reference);
      }
      const Distance got = expect_scalar_sums(actual, expected, {{0, 0, 3300}}, 33);
      EXPECT_EQ(got.non_finite, 2 * unequal);
      EXPECT_EQ(got.expected_non_finite, 2 * in_expected);
    }
  }
}

TEST_P(DistanceKernels, ReadsEveryFiniteFloat16) {
  std::vector<std::uint16_t> bits(0x7C00);
  std::iota(bits.begin(), bits.end(), std::uint16_t{0});
  const TensorView view = view_of(DType::kF16, bits);
  for (std::int64_t start = 0; start < view.numel(); start += 64) {
    const std::vector<Span> spans{{0, start, 64}};
    ASSERT_DOUBLE_EQ(distance(view, view, spans, 64).expected2, scalar_loop(view, view, spans, 64).expected2);
  }
}

TEST_P(DistanceKernels, TinyAndHugeValuesKeepTheirRelativeError) {
  for (const float size : {1e-44F, 1e-30F, 3e38F}) {
    const std::vector<float> expected(100, size);
    const std::vector<float> actual(100, -size);
    const Distance got = distance(view_of(DType::kF32, actual), view_of(DType::kF32, expected));
    EXPECT_NEAR(got.error2 / got.expected2, 4, 1e-12);
    EXPECT_NEAR(1 + (got.drift / got.expected2), -1, 1e-12);
    EXPECT_EQ(got.non_finite, 0);
  }
}

TEST(Distance, SameBitsNeedsEqualBytesNotEqualValues) {
  RandomTensor actual(DType::kF32, 5000, 1);
  RandomTensor expected(DType::kF32, 5000, 1);
  actual.set(7, kNaN);
  expected.set(7, kNaN);
  EXPECT_TRUE(distance(actual.view(), expected.view()).same_bits);
  actual.set(4999, 0.0);
  expected.set(4999, -0.0);
  EXPECT_FALSE(distance(actual.view(), expected.view()).same_bits);
  EXPECT_EQ(distance(actual.view(), expected.view()).error2, 0);
  const std::vector<std::int32_t> zeros(4);
  EXPECT_FALSE(distance(view_of(DType::kF32, zeros), view_of(DType::kI32, zeros)).same_bits);
}

TEST(Distance, ComparesDifferentFloatingTypes) {
  expect_scalar_sums(RandomTensor(DType::kBF16, 5000, 1), RandomTensor(DType::kF32, 5000, 1), {{0, 0, 5000}}, 50);
}

TEST(Distance, IntegerDifferencesAreExactBeyondDoublePrecision) {
  using Integers = std::vector<std::int64_t>;
  constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
  const auto error2 = [](const Integers& actual, const Integers& expected) {
    return distance(view_of(DType::kI64, actual), view_of(DType::kI64, expected)).error2;
  };
  EXPECT_EQ(error2({kLargest, -kLargest}, {kLargest - 1, 3 - kLargest}), 10);
  EXPECT_EQ(error2({kLargest}, {-kLargest - 1}), 0x1p128);
}

TEST(Distance, RowsThatCrossChunksAreSummedWhole) {
  const RandomTensor actual(DType::kBF16, 900'000, 1);
  const RandomTensor expected(DType::kBF16, 900'000, 2);
  expect_scalar_sums(actual, expected, {{0, 0, 900'000}}, 900'000);
  expect_scalar_sums(actual, expected, {{0, 7, 400'000}, {400'000, 400'100, 499'900}}, 200'000);
}

TEST(Distance, TheResultIsTheSameOnOneProcessorAndOnAll) {
  const RandomTensor actual(DType::kF32, 1'500'000, 1);
  const RandomTensor expected(DType::kF32, 1'500'000, 2);
  const auto sums = [&] {
    const Distance got = distance(actual.view(), expected.view());
    return std::tuple(got.count, got.error2, got.expected2, got.drift, got.row_error2);
  };
  const auto on_all = sums();
  on_one_cpu([&] { EXPECT_EQ(sums(), on_all); });
}

TEST(Distance, EmptyTensorsAreEqual) {
  const TensorView empty{DType::kF32, {3, 0}, nullptr};
  EXPECT_EQ(distance(empty, empty).count, 0);
  EXPECT_TRUE(distance(empty, empty).same_bits);
}

TEST(Distance, RefusesToReadOutsideATensor) {
  const RandomTensor ten(DType::kF32, 10, 1);
  EXPECT_THROW(distance(ten.view(), RandomTensor(DType::kF32, 9, 1).view()), base::Error);
  EXPECT_THROW(distance(ten.view(), ten.view(), std::vector<Span>{{0, 5, 6}}, 1), base::Error);
  EXPECT_THROW(distance(ten.view(), ten.view(), std::vector<Span>{{0, 0, 1}}, 0), base::Error);
}

}  // namespace
}  // namespace rankwise::tensor
