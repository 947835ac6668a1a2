#include "tensor/memory_region.hpp"

#include <algorithm>

namespace rankwise::tensor {

MemoryRegion::MemoryRegion(std::int64_t address, std::span<const std::int64_t> shape,
                           std::span<const std::int64_t> strides, std::int64_t width)
    : begin_(address), run_(width) {
  if (std::ranges::count(shape, 0) > 0) {
    run_ = 0;
    return;
  }
  std::vector<Axis> axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1) {
      axes.push_back({shape[i], strides[i] * width, 0});
    }
  }
  std::ranges::sort(axes, {}, &Axis::stride);
  for (const Axis& axis : axes) {
    const std::int64_t extended = span(0) + ((axis.size - 1) * axis.stride);
    if (axes_.empty() && axis.stride <= run_) {
      run_ = extended;
    } else {
      axes_.insert(axes_.begin(), {axis.size, axis.stride, extended});
    }
  }
}

// Tests the sub-region of `*this` from `axis` inwards, placed at address 0, against the sub-region of `other` from
// `other_axis` inwards, placed at `offset`.
bool MemoryRegion::intersects(size_t axis, const MemoryRegion& other, size_t other_axis, std::int64_t offset) const {
  if (offset >= span(axis) || offset + other.span(other_axis) <= 0) {
    return false;
  }
  const std::int64_t step = stride(axis);
  if (step < other.stride(other_axis)) {
    return other.intersects(other_axis, *this, axis, -offset);
  }
  if (step == 0) {
    return true;
  }
  // Where both regions repeat at the same stride, only the difference of their indices matters.
  const bool same_stride = step == other.stride(other_axis);
  const size_t other_rest = other_axis + (same_stride ? 1 : 0);
  const std::int64_t least = same_stride ? 1 - other.axes_[other_axis].size : 0;
  const std::int64_t first = std::max(least, (offset - span(axis + 1)) / step);
  const std::int64_t last = std::min(axes_[axis].size - 1, (offset + other.span(other_rest)) / step);
  for (std::int64_t i = first; i <= last; ++i) {
    if (intersects(axis + 1, other, other_rest, offset - (i * step))) {
      return true;
    }
  }
  return false;
}

bool MemoryRegion::overlaps(const MemoryRegion& other) const {
  return run_ > 0 && other.run_ > 0 && intersects(0, other, 0, other.begin_ - begin_);
}

bool MemoryRegion::covers(const MemoryRegion& other) const {
  return axes_.empty() ? begin() <= other.begin() && other.end() <= end()
                       : begin_ == other.begin_ && run_ == other.run_ && axes_ == other.axes_;
}

}  // namespace rankwise::tensor
