#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "tensor/compare/close_kernel.hpp"

namespace rankwise::tensor {

/// Holds runs of elements of one dtype against a tolerance, by the fastest means that is right. Thread-safe.
class BlockJudge {
 public:
  BlockJudge(DType dtype, const Tolerance& tolerance);

  /// Whether every element is close. At memory speed, unless some lie near the tolerance's edge or are not finite.
  [[nodiscard]] bool all_close(const std::byte* actual, const std::byte* expected, std::int64_t count) const;

  /// Copies up to a block's capacity from element `offset` on.
  void fill(Block& block, const std::byte* actual, const std::byte* expected, std::int64_t offset,
            std::int64_t end) const;

  /// Sets a byte of `wrong` for each element of the block. A greatest difference that does not beat that of `so_far`
  /// may come with any index. The block begins at `index`.
  Tally tally(const Block& block, std::uint8_t* wrong, const Tally& so_far = {}, std::int64_t index = 0) const;

  /// The least atol and rtol, as tallied, made sure to pass despite rounding. Infinite where none would.
  [[nodiscard]] std::pair<double, double> passing_tolerances(const Tally& total) const;

  [[nodiscard]] std::uint64_t checksum(const std::byte* data, std::int64_t count) const {
    return kernels_.checksum(data, count * width_);
  }

 private:
  [[nodiscard]] bool overflows(double rtol) const;
  [[nodiscard]] bool surely_close(const std::byte* actual, const std::byte* expected, std::int64_t count) const;

  DType dtype_;
  size_t width_;
  Tolerance tolerance_;
  CloseKernels kernels_;  // Of a complex dtype's parts.
  double rounded_atol_ = 0;
  double sure_rtol_ = 0;
  double sure_atol_ = 0;
};

}  // namespace rankwise::tensor
