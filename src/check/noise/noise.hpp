#pragma once

#include "check/align/tensor_pair.hpp"

// How far rounding alone moves each tensor, measured by runs of the reference whose values are perturbed.
namespace rankwise::check {

/// The coarsest floating-point type that a run computes in.
tensor::DType precision_of(const Run& run);

class Noise {
 public:
  /// The largest distance of any noise run from the reference, for one rounding unit.
  struct Size {
    double whole = 0;
    double row = 0;
    double drift = 0;
  };

  /// `run` was perturbed by `units`, and holds either distances or tensors.
  void add(const Run& run, const Run& reference, int units = 1);
  [[nodiscard]] bool is_measured() const { return is_measured_; }
  /// Nothing unless every term of `value` was measured.
  [[nodiscard]] std::optional<Size> of(const TensorSum& value) const;

 private:
  std::map<std::pair<int, std::string>, Size> sizes_;  // By rank and key.
  bool is_measured_ = false;
};

}  // namespace rankwise::check
