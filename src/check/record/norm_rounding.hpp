#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string_view>

// Measures the rounding error of clipping norms. On a CPU, ATen's float32 norm and dot add their terms in sequence, so
// the error grows with the length. A sharded gradient then gets another clipping factor than the whole one, an effect
// that perturbing its elements does not reproduce.
namespace rankwise::check {

/// The exact value of a sum of squares that an operator is about to take.
struct LongSum {
  std::int64_t terms = 0;  ///< Zero if the operator takes no long sum of squares.
  double value = 0;
  bool is_rooted = false;  ///< The operator returns the square root of the sum.
};

/// `name` is the operator's, without its namespace, and `input` is one of the tensors in its first argument.
LongSum long_sum(std::string_view name, const at::Tensor& input, c10::ArrayRef<const c10::IValue> arguments);

class NormRounding {
 public:
  /// Measures the operator's `result`, and in a noise run perturbs it.
  void add(const LongSum& exact, const at::Tensor& result);

  /// The relative error of the norm of all that was measured.
  [[nodiscard]] double error() const { return exact_ > 0 ? excess_ / (2 * exact_) : 0; }

  /// From now on, results are perturbed in proportion to `error`, or if it is empty, to the error measured so far.
  void add_noise(std::optional<double> error) {
    adds_noise_ = true;
    given_error_ = error;
  }

 private:
  double exact_ = 0;
  double excess_ = 0;
  bool adds_noise_ = false;
  std::optional<double> given_error_;
};

}  // namespace rankwise::check
