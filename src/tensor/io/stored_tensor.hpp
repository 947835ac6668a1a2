#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tensor/io/input_file.hpp"
#include "tensor/source.hpp"

// A tensor that stays in its files, in one or more chunks, whatever the format.
namespace rankwise::tensor {

/// A box of a tensor, and the position of its elements in a file.
struct Chunk {
  SharedFile file;
  std::int64_t offset = 0;  ///< The first element's position, in bytes.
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

/// A tensor that is stored as one row-major chunk. `shape` must have passed checked_bytes.
StoredTensor whole_tensor(DType dtype, const Shape& shape, const SharedFile& file, std::int64_t offset);

/// Throws Error unless every chunk lies inside its file, and every element in exactly one chunk.
void require_valid(const StoredTensor& tensor);

/// Reads a tensor that has passed require_valid. It uses pread, not mmap, so that the file's pages stay out of this
/// process and a file that shrinks gives an Error instead of SIGBUS.
class StoredSource final : public TensorSource {
 public:
  /// `tensor` must outlive the source.
  explicit StoredSource(const StoredTensor& tensor);

  const std::byte* read(const Box& box, std::byte* buffer) const override;

 private:
  std::shared_ptr<const base::Descriptor> descriptor_of(const InputFile& file) const;

  const StoredTensor& tensor_;
  mutable std::mutex mutex_;
  mutable std::map<const InputFile*, std::shared_ptr<const base::Descriptor>> open_;
};

}  // namespace rankwise::tensor
