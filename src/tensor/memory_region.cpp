#include "tensor/footprint.hpp"

#include <algorithm>

namespace rankwise::tensor {

Footprint::Footprint(std::int64_t address, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                     std::int64_t width)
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
    const std::int64_t extended = reach(0) + ((axis.size - 1) * axis.stride);
    if (axes_.empty() && axis.stride <= run_) {
      run_ = extended;
    } else {
      axes_.insert(axes_.begin(), {axis.size, axis.stride, extended});
    }
  }
}

// Compares this one from `axis` inwards, placed at 0, with the other from `other_axis` inwards, placed at `offset`.
bool Footprint::meets(size_t axis, const Footprint& other, size_t other_axis, std::int64_t offset) const {
  if (offset >= reach(axis) || offset + other.reach(other_axis) <= 0) {
    return false;
  }
  const std::int64_t step = stride(axis);
  if (step < other.stride(other_axis)) {
    return other.meets(other_axis, *this, axis, -offset);
  }
  if (step == 0) {
    return true;
  }
  // Where both repeat at the same stride, only the difference of their indices matters.
  const bool in_step = step == other.stride(other_axis);
  const size_t other_rest = other_axis + (in_step ? 1 : 0);
  const std::int64_t least = in_step ? 1 - other.axes_[other_axis].size : 0;
  const std::int64_t first = std::max(least, (offset - reach(axis + 1)) / step);
  const std::int64_t last = std::min(axes_[axis].size - 1, (offset + other.reach(other_rest)) / step);
  for (std::int64_t i = first; i <= last; ++i) {
    if (meets(axis + 1, other, other_rest, offset - (i * step))) {
      return true;
    }
  }
  return false;
}

bool Footprint::overlaps(const Footprint& other) const {
  return run_ > 0 && other.run_ > 0 && meets(0, other, 0, other.begin_ - begin_);
}

bool Footprint::covers(const Footprint& other) const {
  return axes_.empty() ? begin() <= other.begin() && other.end() <= end()
                       : begin_ == other.begin_ && run_ == other.run_ && axes_ == other.axes_;
}

}  // namespace rankwise::tensor
