#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rankwise::tensor {

/// The bytes that a strided tensor occupies, for testing whether two tensors alias.
class MemoryRegion {
 public:
  /// Strides are in elements of `width` bytes, and not negative.
  MemoryRegion(std::int64_t address, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
               std::int64_t width);

  [[nodiscard]] std::int64_t begin() const { return begin_; }
  [[nodiscard]] std::int64_t end() const { return begin_ + span(0); }

  /// Whether the regions share a byte. Interleaved tensors, such as two columns of a matrix, do not.
  [[nodiscard]] bool overlaps(const MemoryRegion& other) const;

  /// True only if every byte of `other` is in this region. If this region has gaps, it may be a false negative.
  [[nodiscard]] bool covers(const MemoryRegion& other) const;

 private:
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
    std::int64_t span;  ///< Bytes from first to last, over this axis and the axes inside it.

    bool operator==(const Axis&) const = default;
  };

  [[nodiscard]] std::int64_t span(size_t axis) const { return axis < axes_.size() ? axes_[axis].span : run_; }
  [[nodiscard]] std::int64_t stride(size_t axis) const { return axis < axes_.size() ? axes_[axis].stride : 0; }
  [[nodiscard]] bool intersects(size_t axis, const MemoryRegion& other, size_t other_axis, std::int64_t offset) const;

  std::int64_t begin_;
  std::int64_t run_;        // The length of the innermost contiguous run of bytes.
  std::vector<Axis> axes_;  // How the run repeats, the longest stride first.
};

}  // namespace rankwise::tensor
