#include "failure/collectives/sketch.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "failure/collectives/signed_sums.hpp"

namespace rankwise::failure {
namespace {

using tensor::DType;

// By Hoeffding's inequality, errors with random signs add up to more than this many times their 2-norm with a
// probability below 2 exp(-8^2 / 2) = 2.5e-14.
constexpr double kDeviations = 8;
// Squares of doubles vanish below the first and overflow above the second.
constexpr double kLeastNorm = 1e-150;
constexpr double kGreatestNorm = 1e150;

double real(std::uint64_t bits) { return std::bit_cast<double>(bits); }

template <typename T>
void add_integers(const std::byte* data, std::int64_t position, std::int64_t count,
                  std::array<std::uint64_t, 4>& totals) {
  std::array<std::uint64_t, 4> sums = totals;
  for (std::int64_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, data + (i * sizeof(T)), sizeof(T));
    const std::uint64_t random = splitmix64(position + i);
    for (int k = 0; k < std::ssize(sums); ++k) {
      sums[k] += value * (std::rotr(random, 16 * k) | 1U);
    }
  }
  totals = sums;
}

bool may_be_integer_reduction(Reduction reduction, std::span<const Sketch> terms, const Sketch& result) {
  const tensor::DType dtype = result.dtype;
  const size_t unused_bits = 64 - (8 * tensor::size_of(dtype));
  const bool is_signed = dtype == DType::kI64 || dtype == DType::kI32 || dtype == DType::kI16 || dtype == DType::kI8;
  const auto order = [&](std::uint64_t bits) { return (bits << unused_bits) ^ (is_signed ? 1ULL << 63U : 0); };
  const auto agree = [&](auto field) {
    for (size_t i = 0; i < (result.*field).size(); ++i) {
      std::uint64_t expected = (terms[0].*field)[i];
      for (const Sketch& term : terms.subspan(1)) {
        expected = reduce_pair(reduction, expected, (term.*field)[i], order);
      }
      if (order(expected) != order((result.*field)[i])) {
        return false;
      }
    }
    return true;
  };
  // Backends differ in how they round an average, and in whether true and true make 1 or 2.
  const auto is_not_zero_or_one = [](const Sketch& term) { return std::ranges::max(term.samples) > 1; };
  if (reduction == Reduction::kAvg ||
      (dtype == DType::kBool && (reduction == Reduction::kSum || std::ranges::any_of(terms, is_not_zero_or_one)))) {
    return true;
  }
  return agree(&Sketch::samples) && (reduction != Reduction::kSum || agree(&Sketch::sums));
}

/// What rounding can do to one element of a reduction.
struct Rounding {
  double relative;  ///< As a fraction of the sum of the terms' magnitudes.
  double absolute;  ///< From underflow.
  double greatest;  ///< Nothing overflows below this.
  double least;     ///< The least normal number.
};

std::optional<Rounding> rounding_of(tensor::DType dtype, size_t terms) {
  // Each term is rounded once in every addition, and an average may multiply it by a rounded 1 / n.
  const auto steps = static_cast<double>(terms + 1);
  const double relative = std::expm1(steps * std::log1p(tensor::unit_roundoff(dtype)));
  // Subnormal numbers may be flushed to zero, except those of float16.
  const auto with_range = [&](double lost, double greatest, double least) {
    return Rounding{relative, 2 * steps * lost, greatest / (1 + (2 * relative)), least};
  };
  constexpr double kLeastFloat = std::numeric_limits<float>::min();
  constexpr double kLeastDouble = std::numeric_limits<double>::min();
  switch (dtype) {
    case DType::kF64:
      return with_range(kLeastDouble, kGreatestNorm, kLeastDouble);
    case DType::kF32:
    case DType::kBF16:
      return with_range(kLeastFloat, 0x1.FEp127, kLeastFloat);
    case DType::kF16:
      return with_range(0x1p-24, 65504, 0x1p-14);
    default:
      return std::nullopt;  // Some backends saturate 8-bit floats.
  }
}

bool sample_may_fit(Reduction reduction, std::span<const Sketch> terms, size_t index, double result,
                    const Rounding& rounding) {
  double sum = 0;
  double magnitude = 0;
  double product = 1;
  double growth = 1;
  double decay = 1;
  double least = std::numeric_limits<double>::infinity();
  double greatest = -least;
  for (const Sketch& term : terms) {
    const double value = real(term.samples[index]);
    sum += value;
    magnitude += std::abs(value);
    product *= value;
    (std::abs(value) > 1 ? growth : decay) *= std::abs(value);
    least = std::min(least, value);
    greatest = std::max(greatest, value);
  }
  // Twice the bound, since the expected value is rounded too, and some hardware rounds towards zero.
  const auto is_near = [&](double expected, double scale) {
    return result == expected || std::abs(result - expected) <= (2 * rounding.relative * scale) + rounding.absolute;
  };
  const double divisor = reduction == Reduction::kAvg ? static_cast<double>(terms.size()) : 1;
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kAvg:
      return !(magnitude < rounding.greatest) || is_near(sum / divisor, magnitude / divisor);
    case Reduction::kProduct:
      return !(growth < rounding.greatest && decay > 2 * rounding.least) || is_near(product, std::abs(product));
    case Reduction::kMin:
      return std::isnan(magnitude) || is_near(least, 0);
    case Reduction::kMax:
      return std::isnan(magnitude) || is_near(greatest, 0);
    default:
      return true;
  }
}

bool sums_may_fit(std::span<const Sketch> terms, double divisor, const Sketch& result, std::int64_t count,
                  const Rounding& rounding) {
  const double root = std::sqrt(static_cast<double>(count));
  double norms = 0;
  for (const Sketch& term : terms) {
    norms += term.norm + (root * kLeastNorm);
  }
  // No partial sum of an element exceeds `norms`, so past this test a result that is not finite is wrong.
  if (!(norms < rounding.greatest)) {
    return true;
  }
  // The sketches' own sums are random walks of `count` steps, each rounded as a double.
  const double own = 4 * root * tensor::unit_roundoff(DType::kF64);
  const double bound = kDeviations * (((rounding.relative + own) * norms / divisor) + (root * rounding.absolute));
  for (size_t k = 0; k < result.sums.size(); ++k) {
    double sum = 0;
    for (const Sketch& term : terms) {
      sum += real(term.sums[k]);
    }
    if (!(std::abs(real(result.sums[k]) - (sum / divisor)) <= bound)) {
      return false;
    }
  }
  return true;
}

}  // namespace

Sketcher::Sketcher(tensor::DType dtype, std::int64_t count) : sketch_{.dtype = dtype} {
  const auto size = static_cast<std::uint64_t>(std::max<std::int64_t>(count, 1));
  const std::uint64_t last = sampled_.size() - 1;
  for (std::uint64_t i = 0; i <= last; ++i) {
    // Evenly spread, so that no element of a short tensor is left out.
    sampled_[i] = static_cast<std::int64_t>((size - 1) * i / last);
  }
}

void Sketcher::add(const std::byte* data, std::int64_t count) {
  const tensor::DType dtype = sketch_.dtype;
  const size_t width = tensor::size_of(dtype);
  for (size_t i = 0; i < sampled_.size(); ++i) {
    const std::int64_t index = sampled_[i] - position_;
    if (index >= 0 && index < count && tensor::is_floating(dtype)) {
      sketch_.samples[i] = std::bit_cast<std::uint64_t>(tensor::load(dtype, data, index));
    } else if (index >= 0 && index < count) {
      std::memcpy(&sketch_.samples[i], data + (index * width), std::min(width, sizeof(std::uint64_t)));
    }
  }
  if (tensor::is_floating(dtype)) {
    add_signed_sums(dtype, data, position_, count, totals_);
  } else if (width == 1) {
    add_integers<std::uint8_t>(data, position_, count, sketch_.sums);
  } else if (width == 2) {
    add_integers<std::uint16_t>(data, position_, count, sketch_.sums);
  } else if (width == 4) {
    add_integers<std::uint32_t>(data, position_, count, sketch_.sums);
  } else {
    add_integers<std::uint64_t>(data, position_, count, sketch_.sums);
  }
  position_ += count;
}

Sketch Sketcher::sketch() const {
  Sketch sketch = sketch_;
  if (tensor::is_floating(sketch.dtype)) {
    for (size_t k = 0; k < sketch.sums.size(); ++k) {
      sketch.sums[k] = std::bit_cast<std::uint64_t>(totals_[k]);
    }
    sketch.norm = std::sqrt(totals_.back());
  }
  return sketch;
}

bool may_be_reduction(Reduction reduction, std::span<const Sketch> terms, const Sketch& result, std::int64_t count) {
  const tensor::DType dtype = result.dtype;
  if (terms.empty() || count <= 0 || tensor::is_complex(dtype) || reduction == Reduction::kNone ||
      reduction == Reduction::kPremulSum || std::ranges::count(terms, dtype, &Sketch::dtype) != std::ssize(terms)) {
    return true;
  }
  if (!tensor::is_floating(dtype)) {
    return may_be_integer_reduction(reduction, terms, result);
  }
  const std::optional<Rounding> rounding = rounding_of(dtype, terms.size());
  if (!rounding) {
    return true;
  }
  for (size_t i = 0; i < result.samples.size(); ++i) {
    if (!sample_may_fit(reduction, terms, i, real(result.samples[i]), *rounding)) {
      return false;
    }
  }
  const double divisor = reduction == Reduction::kAvg ? static_cast<double>(terms.size()) : 1;
  return (reduction != Reduction::kSum && reduction != Reduction::kAvg) ||
         sums_may_fit(terms, divisor, result, count, *rounding);
}

}  // namespace rankwise::failure
