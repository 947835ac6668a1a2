#pragma once

#include <optional>
#include <span>
#include <string>

#include "tensor/compare/distance.hpp"

// Diagnoses tensors that are aligned by spans and held to a `limit` on the norm of their difference, as in `check`. A
// measured limit takes the place of the estimate of rounding in patterns.hpp.
namespace rankwise::tensor {

/// An explanation may leave at most this fraction of the error, and no more than the limit.
inline constexpr double kMaxResidual = 0.5;
/// A factor that leaves only this fraction of the error explains it, however far that is over the limit. The rest may
/// be a rounding to 16 bits inside a module.
inline constexpr double kNegligibleResidual = 0.05;

/// Calls visit(index in the reference, actual value, reference value).
template <typename Visit>
void for_each_element(const TensorView& actual, const TensorView& reference, std::span<const Span> spans,
                      const Visit& visit) {
  for (const Span& span : spans) {
    for (std::int64_t i = 0; i < span.count; ++i) {
      visit(span.expected + i, actual.at(span.actual + i), reference.at(span.expected + i));
    }
  }
}

/// The least-squares factor between the actual tensor and the reference.
double best_factor(const Distance& error);
/// The squared error that best_factor() leaves.
double residual2_after_factor(const Distance& error);

/// Whether an explanation that leaves the squared error `residual2` accounts for `error`.
bool explains_error(double residual2, const Distance& error, double limit);

/// best_factor(), if it accounts for `error` and is not zero.
std::optional<double> find_factor(const Distance& error, double limit);

/// Whether every element times `factor` is a value of `dtype`, and too many are non-zero for that to be chance.
bool fits_dtype(const TensorView& tensor, DType dtype, double factor = 1);

/// Whether `error` is a rounding of `actual` to `dtype`, perhaps followed by a division by `divisor`, as in a mean.
bool is_rounded_to(DType dtype, const TensorView& actual, const Distance& error, int divisor);

/// What assert_close would say of two tensors of one shape and dtype, such as "the gradient is all zeros" for the
/// `noun` "gradient". Empty if it finds no pattern. It never speaks of rounding, which the limit has ruled out.
std::string describe_pattern(const TensorView& actual, const TensorView& reference, double reference_norm, double limit,
                             const std::string& noun);

}  // namespace rankwise::tensor
