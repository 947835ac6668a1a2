#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "tensor/view.hpp"

namespace rankwise::tensor {

/// A rectangular part of a tensor: `extent` elements along each dimension, starting at `origin`.
struct Box {
  Shape origin;
  Shape extent;
};

/// A tensor that is read one box at a time, so that no copy of the whole is ever needed.
class TensorSource {
 public:
  /// The cost of a read, which decides the size of the boxes and the number of threads that read them.
  enum class Access : std::uint8_t {
    kInPlace,    ///< Contiguous in memory: `read` needs no buffer for a box that is one run of elements. Thread-safe.
    kGathered,   ///< In memory with other strides. Thread-safe.
    kFile,       ///< Each read costs system calls. Thread-safe.
    kCallerOnly  ///< Read only on the thread that started the comparison, as an accelerator's stream demands.
  };

  /// `strides`, in elements, say which dimensions are cheap to read along. Empty means row-major.
  TensorSource(DType dtype, Shape shape, Access access, Shape strides = {})
      : dtype_(dtype), access_(access), shape_(std::move(shape)), strides_(std::move(strides)) {}
  virtual ~TensorSource() = default;
  TensorSource(const TensorSource&) = delete;
  TensorSource& operator=(const TensorSource&) = delete;

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] Access access() const { return access_; }
  [[nodiscard]] const Shape& strides() const { return strides_; }

  /// Returns the elements of a non-empty box, row-major and in this machine's byte order. The result points either into
  /// `buffer`, which must have room for the box, or into the tensor itself. May throw.
  virtual const std::byte* read(const Box& box, std::byte* buffer) const = 0;

 private:
  DType dtype_;
  Access access_;
  Shape shape_;
  Shape strides_;
};

}  // namespace rankwise::tensor
