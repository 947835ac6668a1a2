#include "tensor/strided.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>

namespace rankwise::tensor {
namespace {

/// One dimension of a copy. Its strides are in bytes.
struct Axis {
  std::int64_t size = 1;
  std::int64_t from = 0;
  std::int64_t to = 0;
};

// Copies in square tiles, so that a transposed source is read by whole cache lines even if its stride maps every row to
// the same cache set. The axes are copies, since a store through std::byte may alias a reference and force reloads.
template <size_t kWidth>
void copy_plane(const Axis outer, const Axis inner, const std::byte* from, std::byte* to) {
  constexpr std::int64_t kTile = 8;
  constexpr auto kStep = static_cast<std::int64_t>(kWidth);
  const bool is_contiguous = inner.from == kStep && inner.to == kStep && inner.size >= kTile;
  const std::int64_t tile = std::abs(outer.from) < std::abs(inner.from) ? kTile : inner.size;
  for (std::int64_t start = 0; start < inner.size; start += is_contiguous ? inner.size : tile) {
    const std::int64_t count = std::min(tile, inner.size - start);
    for (std::int64_t row = 0; row < outer.size; ++row) {
      const std::byte* source = from + (row * outer.from) + (start * inner.from);
      std::byte* target = to + (row * outer.to) + (start * inner.to);
      if (is_contiguous) {
        std::memcpy(target, source, inner.size * kWidth);
        continue;
      }
      for (std::int64_t i = 0; i < count; ++i) {
        std::memcpy(target + (i * inner.to), source + (i * inner.from), kWidth);
      }
    }
  }
}

template <size_t kWidth>
void copy_axes(std::span<const Axis> axes, const std::byte* from, std::byte* to) {
  if (axes.size() == 2) {
    copy_plane<kWidth>(axes[0], axes[1], from, to);
    return;
  }
  for (std::int64_t i = 0; i < axes[0].size; ++i) {
    copy_axes<kWidth>(axes.subspan(1), from + (i * axes[0].from), to + (i * axes[0].to));
  }
}

/// Merges and orders the dimensions of a copy into at least two axes. The last is the destination's innermost, and the
/// one before it has the smallest source stride of the rest.
std::vector<Axis> plan_axes(const Shape& extent, std::int64_t width, const Shape& from, const Shape& to) {
  std::vector<Axis> axes;
  for (size_t i = 0; i < extent.size(); ++i) {
    const Axis axis{extent[i], from[i] * width, to[i] * width};
    if (!axes.empty() && axes.back().from == axis.from * axis.size && axes.back().to == axis.to * axis.size) {
      axes.back() = {axes.back().size * axis.size, axis.from, axis.to};
    } else if (axis.size != 1) {
      axes.push_back(axis);
    }
  }
  if (axes.size() < 2) {
    axes.insert(axes.begin(), 2 - axes.size(), Axis{});
  }
  std::stable_sort(axes.begin(), axes.end() - 1,
                   [](const Axis& a, const Axis& b) { return std::abs(a.from) > std::abs(b.from); });
  return axes;
}

}  // namespace

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * shape[i - 1];
  }
  return strides;
}

bool is_row_major(const Shape& shape, const Shape& strides) {
  std::int64_t next = 1;
  for (size_t i = shape.size(); i-- > 0; next *= shape[i]) {
    if (shape[i] != 1 && strides[i] != next) {
      return false;
    }
  }
  return true;
}

Shape unravel(std::int64_t index, const Shape& shape) {
  Shape position(shape.size());
  for (size_t i = shape.size(); i-- > 0; index /= shape[i]) {
    position[i] = index % shape[i];
  }
  return position;
}

void copy_strided(const Shape& extent, size_t width, const std::byte* from, const Shape& from_strides, std::byte* to,
                  const Shape& to_strides) {
  if (numel_of(extent) == 0) {
    return;
  }
  const std::vector<Axis> axes = plan_axes(extent, static_cast<std::int64_t>(width), from_strides, to_strides);
  switch (width) {
    case 1:
      return copy_axes<1>(axes, from, to);
    case 2:
      return copy_axes<2>(axes, from, to);
    case 4:
      return copy_axes<4>(axes, from, to);
    case 8:
      return copy_axes<8>(axes, from, to);
    default:
      return copy_axes<16>(axes, from, to);
  }
}

StridedSource::StridedSource(DType dtype, const Shape& shape, const Shape& strides, const std::byte* data)
    : TensorSource(dtype, shape, is_row_major(shape, strides) ? Access::kInPlace : Access::kGathered, strides),
      data_(data) {}

StridedSource::StridedSource(const TensorView& view)
    : StridedSource(view.dtype, view.shape, row_major_strides(view.shape), view.data) {}

const std::byte* StridedSource::read(const Box& box, std::byte* buffer) const {
  const std::int64_t offset = std::inner_product(box.origin.begin(), box.origin.end(), strides().begin(), int64_t{0});
  const std::byte* start = data_ + (offset * static_cast<std::int64_t>(size_of(dtype())));
  if (is_row_major(box.extent, strides())) {
    return start;
  }
  copy_strided(box.extent, size_of(dtype()), start, strides(), buffer, row_major_strides(box.extent));
  return buffer;
}

}  // namespace rankwise::tensor
