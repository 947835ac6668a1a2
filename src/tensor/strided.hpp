#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/source.hpp"

namespace rankwise::tensor {

Shape row_major_strides(const Shape& shape);

/// Whether the elements follow one another in row-major order.
bool is_row_major(const Shape& shape, const Shape& strides);

/// The position of element `index`, counted in row-major order.
Shape unravel(std::int64_t index, const Shape& shape);

/// Copies `extent` elements of `width` bytes between two layouts. Strides are in elements, and may be zero or negative
/// in the origin. Neither side needs to be aligned.
void copy_strided(const Shape& extent, size_t width, const std::byte* from, const Shape& from_strides, std::byte* to,
                  const Shape& to_strides);

/// A tensor with any strides, in memory that someone else owns.
class StridedSource final : public TensorSource {
 public:
  StridedSource(DType dtype, const Shape& shape, const Shape& strides, const std::byte* data);
  explicit StridedSource(const TensorView& view);

  const std::byte* read(const Box& box, std::byte* buffer) const override;

 private:
  const std::byte* data_;
};

}  // namespace rankwise::tensor
