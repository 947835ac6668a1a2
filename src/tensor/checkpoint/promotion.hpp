#pragma once

#include "base/error.hpp"
#include "tensor/source.hpp"

// Type promotion, for comparing stored tensors of different dtypes.
namespace rankwise::tensor {

/// A dtype that holds the values of both. Unlike PyTorch's, it never rounds an integer to a narrow float.
DType promote(DType a, DType b);

/// The less precise dtype, whose default tolerance applies. Integers count as exact.
DType coarser(DType a, DType b);

/// Thrown for a uint64 of 2^63 or more that is compared with another integer dtype, since int64 cannot hold it.
struct Unrepresentable : base::Error {
  using base::Error::Error;
};

/// Converts another source, which must outlive this one, to a dtype from `promote`. `read` may throw Unrepresentable.
class PromotedSource final : public TensorSource {
 public:
  PromotedSource(const TensorSource& source, DType dtype)
      : TensorSource(dtype, source.shape(), Access::kFile, source.strides()), source_(source) {}

  const std::byte* read(const Box& box, std::byte* buffer) const override;

 private:
  const TensorSource& source_;
};

}  // namespace rankwise::tensor
