#include "tensor/diagnose/aligned_values.hpp"

#include <cmath>

#include "tensor/diagnose/patterns.hpp"
#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

/// With a limit of zero, as under --exact, an explanation may still leave this fraction of the reference's norm.
constexpr double kMinLimit = 1e-6;
/// The difference of two sums is only as exact as the distance kernel's float32 partial sums.
constexpr double kCancellation = 1e-5;
/// Fewer non-zero values fit a narrower dtype by chance.
constexpr std::int64_t kMinValuesForDtype = 8;
/// A relative error of more unit roundoffs than this is not a rounding to that dtype.
constexpr double kMaxRoundingUnits = 32;

}  // namespace

double best_factor(const Distance& error) { return error.expected2 > 0 ? 1 + (error.drift / error.expected2) : 1; }

double residual2_after_factor(const Distance& error) {
  const double along = error.expected2 > 0 ? error.drift * error.drift / error.expected2 : 0;
  return std::max(0.0, (error.error2 * (1 - kCancellation)) - along);
}

bool explains_error(double residual2, const Distance& error, double limit) {
  const double allowed = std::max(limit, kMinLimit * std::sqrt(error.expected2));
  return residual2 <= allowed * allowed && residual2 <= kMaxResidual * kMaxResidual * error.error2;
}

std::optional<double> find_factor(const Distance& error, double limit) {
  const double factor = best_factor(error);
  const double residual2 = residual2_after_factor(error);
  // A factor above 1 scales the rounding too.
  const bool fits = explains_error(residual2, error, std::max(1.0, std::abs(factor)) * limit) ||
                    residual2 <= kNegligibleResidual * kNegligibleResidual * error.error2;
  return error.count < 2 || std::abs(factor) < kMinLimit || !fits ? std::nullopt : std::optional(factor);
}

bool fits_dtype(const TensorView& tensor, DType dtype, double factor) {
  std::int64_t non_zero = 0;
  for (std::int64_t i = 0, count = tensor.numel(); i < count; ++i) {
    const double value = factor == 1 ? tensor.at(i) : static_cast<float>(tensor.at(i) * factor);
    if (!representable(dtype, value)) {
      return false;
    }
    non_zero += value != 0 ? 1 : 0;
  }
  return non_zero > 0 && non_zero >= std::min(kMinValuesForDtype, tensor.numel());
}

bool is_rounded_to(DType dtype, const TensorView& actual, const Distance& error, int divisor) {
  return error.error2 <= std::pow(kMaxRoundingUnits * unit_roundoff(dtype), 2) * error.expected2 &&
         (fits_dtype(actual, dtype) || fits_dtype(actual, dtype, divisor));
}

std::string describe_pattern(const TensorView& actual, const TensorView& reference, double reference_norm, double limit,
                             const std::string& noun) {
  // An element's tolerance is its even part of the limit, plus a part that grows with the element as rounding does.
  const auto part = [&](double whole) { return std::isfinite(limit / whole) ? limit / whole : 0; };
  const Tolerance tolerance{
      .rtol = part(reference_norm), .atol = part(std::sqrt(reference.numel())), .equal_nan = true};
  const StridedSource actual_source(actual);
  const StridedSource reference_source(reference);
  std::optional<Pattern> pattern;
  const auto examine = [&](const Mismatch& mismatch) {
    Evidence evidence(actual_source, reference_source, mismatch);
    evidence.actual_name = "the " + noun;
    evidence.expected_name = "the reference";
    pattern = find_structure(evidence, locate(evidence));
  };
  find_mismatch(actual_source, reference_source, tolerance, {examine});
  return pattern ? pattern->summary : "";
}

}  // namespace rankwise::tensor
