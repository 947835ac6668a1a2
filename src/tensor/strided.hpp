#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/source.hpp"

// Index arithmetic and copies for tensors with arbitrary strides.
namespace rankwise::tensor {

Shape row_major_strides(const Shape& shape);

/// Whether the tensor is contiguous in row-major order.
bool is_row_major(const Shape& shape, const Shape& strides);

/// The position of element `index`, counted in row-major order.
Shape unravel(std::int64_t index, const Shape& shape);

/// Copies `extent` elements of `width` bytes between two layouts. Strides are in elements, and `from_strides` may be
/// zero or negative. Neither pointer needs to be aligned.
void copy_strided(const Shape& extent, size_t width, const std::byte* from, const Shape& from_strides, std::byte* to,
                  const Shape& to_strides);

/// A TensorSource over memory that it does not own, with any strides.
class StridedSource final : public TensorSource {
 public:
  StridedSource(DType dtype, const Shape& shape, const Shape& strides, const std::byte* data);
  explicit StridedSource(const TensorView& view);

  const std::byte* read(const Box& box, std::byte* buffer) const override;

 private:
  const std::byte* data_;
};

}  // namespace rankwise::tensor
