#pragma once

#include <utility>

#include "tensor/compare/close_kernel.hpp"

namespace rankwise::tensor {

/// Tests runs of elements of one dtype against a tolerance, with a vector kernel wherever one gives the exact result
/// and the scalar loop elsewhere. Thread-safe.
class BlockComparer {
 public:
  BlockComparer(DType dtype, const Tolerance& tolerance);

  /// Whether every element is close. Runs at memory speed, unless some are near the tolerance or are not finite.
  [[nodiscard]] bool all_close(const std::byte* actual, const std::byte* expected, std::int64_t count) const;

  /// Copies the elements from `offset` on into `block`, up to its capacity or to `end`.
  void fill(Block& block, const std::byte* actual, const std::byte* expected, std::int64_t offset,
            std::int64_t end) const;

  /// Measures a block that begins at tensor index `index`, and sets each element's byte of `wrong`. The index of a
  /// largest difference is valid only if that difference exceeds the one in `so_far`.
  ErrorStats stats(const Block& block, std::uint8_t* wrong, const ErrorStats& so_far = {},
                   std::int64_t index = 0) const;

  /// The needed atol and rtol, enlarged so that they pass despite rounding. Infinite where no value would.
  [[nodiscard]] std::pair<double, double> passing_tolerances(const ErrorStats& total) const;

  [[nodiscard]] std::uint64_t checksum(const std::byte* data, std::int64_t count) const {
    return kernels_.checksum(data, count * width_);
  }

 private:
  [[nodiscard]] bool overflows(double rtol) const;
  [[nodiscard]] bool passes_fast_test(const std::byte* actual, const std::byte* expected, std::int64_t count) const;

  DType dtype_;
  size_t width_;
  Tolerance tolerance_;
  CloseKernels kernels_;  // For a complex dtype, those of its parts.
  double rounded_atol_ = 0;
  double fast_rtol_ = 0;
  double fast_atol_ = 0;
};

}  // namespace rankwise::tensor
