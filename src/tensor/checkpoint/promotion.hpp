#pragma once

#include "base/error.hpp"
#include "tensor/source.hpp"

namespace rankwise::tensor {

/// A dtype that holds the values of both. Unlike PyTorch's, it never rounds an integer to a narrow float.
DType promote(DType a, DType b);

/// The one whose default tolerance applies: the less precise, where an integer is exact.
DType coarser(DType a, DType b);

/// No dtype holds both a negative integer and a uint64 from 2^63 on.
struct Unrepresentable : base::Error {
  using base::Error::Error;
};

/// Reads another source, which must outlive it, in a dtype that `promote` gave. May throw Unrepresentable.
class PromotedSource final : public TensorSource {
 public:
  PromotedSource(const TensorSource& source, DType dtype)
      : TensorSource(dtype, source.shape(), Access::kFile, source.strides()), source_(source) {}

  const std::byte* read(const Box& box, std::byte* buffer) const override;

 private:
  const TensorSource& source_;
};

}  // namespace rankwise::tensor
