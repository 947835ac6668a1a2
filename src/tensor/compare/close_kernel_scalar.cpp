#include <algorithm>
#include <bit>
#include <limits>

#include "tensor/compare/close_kernel.hpp"

namespace rankwise::tensor {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The terms of one element's test, each rounded as PyTorch rounds it.
struct Terms {
  long double difference = 0;  ///< The value that is tested against the tolerance.
  long double reported = 0;    ///< The value in the message, which for integers is exact.
  long double magnitude = 0;   ///< |expected|
  long double scaled = 0;      ///< rtol * |expected|
  long double atol = 0;
  long double allowed = 0;
  long double relative = 0;
};

Terms exact_terms(long double actual, long double expected, const Tolerance& tolerance) {
  const long double difference = std::abs(actual - expected);
  const long double magnitude = std::abs(expected);
  const long double scaled = tolerance.rtol * magnitude;
  return {difference, difference, magnitude, scaled, tolerance.atol, tolerance.atol + scaled, difference / magnitude};
}

// One operation in double, rounded to a narrower dtype, gives the same result as that operation in the narrower dtype.
Terms rounded_terms(DType dtype, double actual, double expected, const Tolerance& tolerance) {
  const auto rounded = [&](double value) { return round_to(dtype, value); };
  // PyTorch multiplies a half-precision tensor by a float32 scalar, but rounds the scalar before it adds one.
  const double rtol = round_to(dtype == DType::kF64 ? dtype : DType::kF32, tolerance.rtol);
  const double atol = rounded(tolerance.atol);
  const double difference = std::abs(rounded(actual - expected));
  const double magnitude = std::abs(expected);
  const double scaled = rounded(rtol * magnitude);
  return {difference, difference, magnitude, scaled, atol, rounded(atol + scaled), rounded(difference / magnitude)};
}

// PyTorch converts a real factor to complex first, even the -1 of a subtraction. So each part is multiplied by a zero,
// which turns an infinite part into NaN.
std::complex<double> times(double factor, std::complex<double> value) {
  return {(factor * value.real()) - (0 * value.imag()), (factor * value.imag()) + (0 * value.real())};
}

// PyTorch's vector and scalar kernels differ in the last bit of a modulus. This follows the vector kernel, which
// handles most elements and almost always rounds correctly.
Terms complex_terms(DType part, std::complex<double> actual, std::complex<double> expected,
                    const Tolerance& tolerance) {
  const auto rounded = [&](double value) { return round_to(part, value); };
  const auto modulus = [&](std::complex<double> value) {
    return rounded(static_cast<double>(std::abs(Value(rounded(value.real()), rounded(value.imag())))));
  };
  const double atol = rounded(tolerance.atol);
  const double difference = modulus(actual + times(-1, expected));
  const double magnitude = modulus(expected);
  const double scaled = modulus(times(rounded(tolerance.rtol), expected));
  return {difference, difference, magnitude, scaled, atol, rounded(atol + scaled), rounded(difference / magnitude)};
}

Terms integer_terms(long double actual, long double expected, const Tolerance& tolerance) {
  if (!tolerance.integer_arithmetic) {
    return exact_terms(actual, expected, tolerance);
  }
  const DType dtype = *tolerance.integer_arithmetic;
  const auto converted = [&](long double value) {
    return dtype == DType::kF64 ? static_cast<double>(value) : round_to(dtype, static_cast<float>(value));
  };
  Terms terms = rounded_terms(dtype, converted(actual), converted(expected), tolerance);
  terms.reported = std::abs(actual - expected);
  terms.relative = round_to(dtype, converted(terms.reported) / std::abs(converted(expected)));
  return terms;
}

Terms terms_of(DType dtype, const Value& actual, const Value& expected, const Tolerance& tolerance) {
  if (unit_roundoff(dtype) == 0) {
    return integer_terms(actual.real(), expected.real(), tolerance);
  }
  if (is_complex(dtype)) {
    return complex_terms(part_of(dtype), std::complex<double>(actual), std::complex<double>(expected), tolerance);
  }
  // PyTorch has no arithmetic in float8.
  return rounded_terms(size_of(dtype) == 1 ? DType::kF32 : dtype, static_cast<double>(actual.real()),
                       static_cast<double>(expected.real()), tolerance);
}

bool is_nan(const Value& value) { return std::isnan(value.real()) || std::isnan(value.imag()); }

int digits_of(long double value) {
  const std::uint64_t bits = std::bit_cast<std::uint64_t>(static_cast<double>(value)) | (std::uint64_t{1} << 52U);
  return std::isfinite(value) ? 53 - std::countr_zero(bits) : 1;
}

void add(long double actual, long double expected, Sums& sums) {
  const auto error = static_cast<double>(actual - expected);
  const auto reference = static_cast<double>(expected);
  if (std::isfinite(error)) {
    sums.count += 1;
    sums.error += error;
    sums.error2 += error * error;
    sums.expected2 += reference * reference;
    sums.drift += error * reference;
  }
}

void add_wrong(std::int64_t index, const Value& actual, const Value& expected, const Terms& terms, ErrorStats& stats) {
  stats.wrong += 1;
  if (exceeds(terms.reported, stats.absolute.value)) {
    stats.absolute = {terms.reported, index};
  }
  if (exceeds(terms.relative, stats.relative.value)) {
    stats.relative = {terms.relative, index};
  }
  stats.actual_zero += actual == Value{} ? 1 : 0;
  stats.expected_zero += expected == Value{} ? 1 : 0;
  stats.actual_nan += is_nan(actual) ? 1 : 0;
  stats.expected_nan += is_nan(expected) ? 1 : 0;
  stats.both_nan += is_nan(actual) && is_nan(expected) ? 1 : 0;
  if (!std::isfinite(terms.difference)) {
    stats.infinite += is_nan(actual) || is_nan(expected) ? 0 : 1;
    stats.needed_atol = stats.needed_rtol = kInfinity;
    return;
  }
  const long double difference = std::max(terms.difference, terms.reported);
  // An infinite rtol times zero is NaN, and stays so whatever is added to it.
  const double atol = std::isnan(terms.scaled) ? kInfinity : static_cast<double>(difference - terms.scaled);
  stats.needed_atol = std::max(stats.needed_atol, atol);
  stats.needed_rtol = std::max(stats.needed_rtol, static_cast<double>((difference - terms.atol) / terms.magnitude));
}

}  // namespace

ErrorStats scalar_stats(DType dtype, const Block& block, const Tolerance& tolerance, std::uint8_t* wrong) {
  const bool complex = is_complex(dtype);
  const bool inexact = unit_roundoff(dtype) > 0;
  const bool has_tolerance = tolerance.rtol != 0 || tolerance.atol != 0;
  ErrorStats stats;
  for (std::int64_t i = 0; i < block.count; ++i) {
    const Value actual = load_exact(dtype, block.actual.data(), i);
    const Value expected = load_exact(dtype, block.expected.data(), i);
    const auto add_to = [&](Sums& sums) {
      add(actual.real(), expected.real(), sums);
      if (complex) {
        add(actual.imag(), expected.imag(), sums);
      }
    };
    add_to(stats.all);
    if (inexact) {
      stats.actual_digits = std::max({stats.actual_digits, digits_of(actual.real()), digits_of(actual.imag())});
      stats.expected_digits = std::max({stats.expected_digits, digits_of(expected.real()), digits_of(expected.imag())});
    }
    wrong[i] = 0;
    if (actual == expected || (tolerance.equal_nan && is_nan(actual) && is_nan(expected))) {
      continue;
    }
    const Terms terms = terms_of(dtype, actual, expected, tolerance);
    if (!(has_tolerance && std::isfinite(terms.difference) && terms.difference <= terms.allowed)) {
      wrong[i] = 1;
      add_to(stats.of_wrong);
      add_wrong(i, actual, expected, terms, stats);
    }
  }
  return stats;
}

}  // namespace rankwise::tensor
