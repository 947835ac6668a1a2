#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tensor/io/container.hpp"
#include "tensor/source.hpp"

namespace rankwise::tensor {

/// A box of a tensor, and where its elements lie.
struct Chunk {
  SharedContainer container;
  std::int64_t offset = 0;  ///< Of the first element, in bytes.
  Box box;
  Shape strides;  ///< In elements.
};

struct StoredTensor {
  DType dtype = DType::kF32;
  Shape shape;
  std::vector<Chunk> chunks;
  bool big_endian = false;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// The size of a tensor in bytes. Throws Error for a negative dimension, too many of them, or an overflow.
std::int64_t checked_bytes(DType dtype, const Shape& shape);

/// A tensor that lies in one row-major piece. `shape` must have passed checked_bytes.
StoredTensor whole_tensor(DType dtype, const Shape& shape, const SharedContainer& container, std::int64_t offset);

/// Throws Error unless every chunk lies inside its container, and every element in exactly one chunk.
void require_valid(const StoredTensor& tensor);

/// Reads a valid tensor with pread. Unlike a mapping, that keeps the file's pages out of this process, and makes a
/// file that shrinks an Error instead of a signal.
class StoredSource final : public TensorSource {
 public:
  /// `tensor` must outlive the source.
  explicit StoredSource(const StoredTensor& tensor);

  const std::byte* read(const Box& box, std::byte* buffer) const override;

 private:
  std::shared_ptr<const base::Descriptor> descriptor_of(const Container& container) const;

  const StoredTensor& tensor_;
  mutable std::mutex mutex_;
  mutable std::map<const Container*, std::shared_ptr<const base::Descriptor>> open_;
};

}  // namespace rankwise::tensor
