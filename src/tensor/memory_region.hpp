#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rankwise::tensor {

/// The bytes that a strided tensor occupies.
class Footprint {
 public:
  /// Strides are in elements of `width` bytes, and not negative.
  Footprint(std::int64_t address, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
            std::int64_t width);

  [[nodiscard]] std::int64_t begin() const { return begin_; }
  [[nodiscard]] std::int64_t end() const { return begin_ + reach(0); }

  /// Whether some byte is in both. Interleaved tensors, such as two columns of a matrix, do not overlap.
  [[nodiscard]] bool overlaps(const Footprint& other) const;

  /// True only if every byte of `other` is in this one. It may be false even then, if this one has gaps.
  [[nodiscard]] bool covers(const Footprint& other) const;

 private:
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
    std::int64_t reach;  ///< From the first byte to the end of the last, along this axis and those inside it.

    bool operator==(const Axis&) const = default;
  };

  [[nodiscard]] std::int64_t reach(size_t axis) const { return axis < axes_.size() ? axes_[axis].reach : run_; }
  [[nodiscard]] std::int64_t stride(size_t axis) const { return axis < axes_.size() ? axes_[axis].stride : 0; }
  [[nodiscard]] bool meets(size_t axis, const Footprint& other, size_t other_axis, std::int64_t offset) const;

  std::int64_t begin_;
  std::int64_t run_;        // The bytes that follow one another without a gap.
  std::vector<Axis> axes_;  // How that run repeats, the longest stride first.
};

}  // namespace rankwise::tensor
