#pragma once

#include <ATen/core/TensorBase.h>

#include <functional>
#include <optional>

#include "tensor/aten/dtype.hpp"
#include "tensor/memory_region.hpp"
#include "tensor/view.hpp"

namespace rankwise::failure {

/// Whether the tensor's values lie in its storage, at its strides. False for sparse tensors and wrappers.
bool is_plain(const at::TensorBase& tensor);

/// `tensor` must be plain.
tensor::MemoryRegion memory_region_of(const at::TensorBase& tensor);

/// Whether the calling thread's stream on `device` is capturing a graph. Nothing may wait for the stream meanwhile.
bool is_capturing(c10::Device device);

/// The memory of a plain tensor, which it does not keep alive.
class WeakTensor {
 public:
  using Reader = std::function<void(const std::byte* data, std::int64_t count)>;

  explicit WeakTensor(const at::TensorBase& tensor);

  [[nodiscard]] const tensor::MemoryRegion& memory_region() const { return memory_region_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] size_t width() const { return c10::elementSize(type_); }
  [[nodiscard]] std::optional<tensor::DType> dtype() const { return tensor::dtype_of(type_); }

  /// False once the memory was freed or moved, as FSDP does under a live tensor.
  [[nodiscard]] bool is_in_place() const;

  /// Keeps the memory alive. Releasing the result may need the GIL.
  [[nodiscard]] c10::intrusive_ptr<c10::StorageImpl> pin() const { return storage_.lock(); }

  /// Passes on `count` values from index `first`, in row-major order and in pieces of bounded size. Returns false if
  /// they are gone. An accelerator's values are copied on the current stream, which the host waits for.
  [[nodiscard]] bool read(std::int64_t first, std::int64_t count, const Reader& reader) const;

 private:
  void copy(const c10::Storage& storage, std::int64_t offset, const tensor::Shape& extent, std::byte* to) const;

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const void* base_;
  std::int64_t offset_;
  tensor::Shape shape_;
  tensor::Shape strides_;
  c10::ScalarType type_;
  c10::Device device_;
  tensor::MemoryRegion memory_region_;
};

}  // namespace rankwise::failure
