#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <stdexcept>

#include "tensor/strided.hpp"
#include "testing/assert_close/values.hpp"

namespace rankwise::testing {
namespace {

/// Whether the bytes behind the data pointer are the tensor's values.
bool is_directly_readable(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kIndirect({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                           c10::DispatchKey::ZeroTensor, c10::DispatchKey::Functionalize,
                                           c10::DispatchKey::Python, c10::DispatchKey::FuncTorchGradWrapper,
                                           c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched});
  return !tensor.is_quantized() && !tensor.key_set().has_any(kIndirect) && tensor.has_storage();
}

// FSDP shrinks a parameter's storage to nothing and leaves its shape.
void require_memory(const at::Tensor& tensor) {
  const size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                         static_cast<size_t>(tensor.storage_offset()));
  if (tensor.storage().nbytes() < needed) {
    throw std::invalid_argument(
        fmt::format("cannot compare a tensor whose memory was freed: it needs {} bytes, and its "
                    "storage has {}",
                    needed, tensor.storage().nbytes()));
  }
}

// ATen cannot slice values that share a byte, nor a quantizer whose zero points are floats.
bool can_narrow(const at::Tensor& tensor) {
  return !tensor.is_quantized() || (tensor.scalar_type() != at::kQUInt4x2 && tensor.scalar_type() != at::kQUInt2x4 &&
                                    tensor.qscheme() != at::kPerChannelAffineFloatQParams);
}

class CopiedSource final : public tensor::TensorSource {
 public:
  CopiedSource(const at::Tensor& tensor, at::ScalarType type, tensor::DType dtype)
      : tensor::TensorSource(dtype, tensor.sizes().vec(), Access::kCallerOnly, tensor.strides().vec()),
        tensor_(can_narrow(tensor) ? tensor.detach() : tensor.dequantize()),
        type_(type) {}

  // A blocking copy to the host waits for the calling thread's current stream.
  const std::byte* read(const tensor::Box& box, std::byte* buffer) const override {
    at::Tensor slice = tensor_;
    for (size_t i = 0; i < box.extent.size(); ++i) {
      if (box.extent[i] != shape()[i]) {
        slice = slice.narrow(static_cast<std::int64_t>(i), box.origin[i], box.extent[i]);
      }
    }
    if (slice.is_quantized()) {
      slice = slice.dequantize();
    }
    if (slice.scalar_type() != type_) {
      // The host converts, because not every device has every dtype. A lazy negation is resolved first, because ATen
      // can lose it in the conversion.
      slice = slice.cpu().resolve_neg();
    }
    at::from_blob(buffer, box.extent, at::TensorOptions().dtype(type_).device(at::kCPU)).copy_(slice);
    return buffer;
  }

 private:
  at::Tensor tensor_;
  at::ScalarType type_;
};

}  // namespace

std::unique_ptr<tensor::TensorSource> source_of(const at::Tensor& tensor, at::ScalarType type) {
  const std::optional<tensor::DType> dtype = tensor::dtype_of(type);
  if (!dtype) {
    throw std::invalid_argument(fmt::format("cannot compare values of type {}", c10::toString(type)));
  }
  const bool direct = is_directly_readable(tensor);
  if (direct && (tensor.is_cpu() || tensor.is_cuda())) {
    require_memory(tensor);
  }
  if (direct && tensor.is_cpu() && tensor.scalar_type() == type) {
    return std::make_unique<tensor::StridedSource>(*dtype, tensor.sizes().vec(), tensor.strides().vec(),
                                                   static_cast<const std::byte*>(tensor.const_data_ptr()));
  }
  return std::make_unique<CopiedSource>(tensor, type, *dtype);
}

}  // namespace rankwise::testing
