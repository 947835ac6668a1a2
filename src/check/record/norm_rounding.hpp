#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string_view>

// On a CPU, ATen's float32 norm and dot add their terms one after another, so the result drifts with the length. A
// sharded gradient then gets another clipping factor than the whole one, which moving its elements does not show.
namespace rankwise::check {

/// The exact value of a sum of squares that an operator is about to take.
struct LongSum {
  std::int64_t terms = 0;  ///< Zero if the operator takes none.
  double value = 0;
  bool is_rooted = false;
};

/// `name` is the operator's, without its namespace, and `input` is one of the tensors in its first argument.
LongSum long_sum(std::string_view name, const at::Tensor& input, c10::ArrayRef<const c10::IValue> arguments);

class NormRounding {
 public:
  /// Measures the operator's `result`, and in a noise run moves it.
  void add(const LongSum& exact, const at::Tensor& result);

  /// The relative error of the norm of all that was measured.
  [[nodiscard]] double error() const { return exact_ > 0 ? excess_ / (2 * exact_) : 0; }

  /// From now on, results are moved in proportion to `error`, or else to this run's own.
  void add_noise(std::optional<double> error) {
    adds_noise_ = true;
    given_ = error;
  }

 private:
  double exact_ = 0;
  double excess_ = 0;
  bool adds_noise_ = false;
  std::optional<double> given_;
};

}  // namespace rankwise::check
