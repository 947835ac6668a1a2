#pragma once

#include "operators/judge/reference.hpp"
#include "operators/judge/tuning.hpp"

// Whether the outputs of a call are float64's, to rounding.
namespace rankwise::operators {

/// An output that is wrong. The three tensors are contiguous and in float64, with a last dimension of 2 if it is
/// complex.
struct WrongOutput {
  Output output;
  at::Tensor actual;
  at::Tensor expected;  ///< Its shape may be another.
  at::Tensor rounding;  ///< The error that one rounding explains. Infinite where any value is accepted.
  tuning::Limits limits;
};

/// Zero for equal values, two NaNs among them. Infinite if only one is NaN.
inline double error_over_rounding(double actual, double expected, double rounding) {
  if (actual == expected || (std::isnan(actual) && std::isnan(expected)) || std::isinf(rounding)) {
    return 0;
  }
  const double ratio = std::abs(actual - expected) / rounding;
  return std::isnan(ratio) ? HUGE_VAL : ratio;
}

struct Assessment {
  double ratio = 0;  ///< The largest error over its limit.
  std::optional<WrongOutput> wrong{};
};

class Assessor {
 public:
  /// `allowed_unit` is the unit roundoff of a lower precision that the program allows this call, or 0. `actual` is from
  /// any run of `call`, which must outlive the assessor. Throws if the CPU cannot compute the call.
  Assessor(const Call& call, const Outputs& actual, double allowed_unit);

  /// Takes further float64 runs only if they are needed to pass.
  Assessment assess(const Outputs& actual);

 private:
  [[nodiscard]] double unit_of(const at::Tensor& output) const;
  [[nodiscard]] tuning::Limits limits_of(const Output& output) const;
  [[nodiscard]] double least_rounding(const at::Tensor& output, const at::Tensor& expected) const;
  [[nodiscard]] double quick_ratio(const Output& output, const at::Tensor& expected) const;
  [[nodiscard]] Assessment assess_fully(const Output& actual, size_t number) const;
  bool add_variant(const Outputs& actual);

  const Call& call_;
  Outputs expected_;
  at::ScalarType dtype_;
  double input_unit_;
  std::vector<at::Tensor> spreads_;  // For each output: how far the variants have moved each element.
  int variants_ = 0;
};

}  // namespace rankwise::operators
