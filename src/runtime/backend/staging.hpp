#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "runtime/backend/shm/call.hpp"

// Conversions between tensors and the bytes that an engine moves.
namespace rankwise::runtime {

/// While it lives, this thread's ATen calls are hidden from autograd, autocast, dispatch modes and profilers. A call
/// may be run by any thread, and must not depend on what that thread has switched on.
class PlainDispatchGuard {
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard records_;
};

/// A tensor's elements as contiguous bytes on the engine's device, in the order of their indices. Copies only if the
/// tensor is not in that form already.
class StagedTensor {
 public:
  enum class Use : std::uint8_t { kRead, kWrite, kReadWrite };

  StagedTensor(const at::Tensor& tensor, Use use, c10::Device device, at::ScalarType dtype);

  [[nodiscard]] Bytes bytes() const { return bytes_; }

  /// Replaces the bytes with a copy, for an input that an output would overwrite.
  void detach(c10::Device device);

  void write_back() const;

 private:
  void use_copy(at::Tensor copy);

  at::Tensor tensor_;
  at::Tensor copy_;
  Bytes bytes_;
};

/// A tensor over bytes that it does not own.
at::Tensor as_tensor(Bytes bytes, c10::Device device, at::ScalarType dtype = at::kByte);

Bytes bytes_of(const at::Tensor& contiguous);

c10::Stream current_stream(c10::Device device);

}  // namespace rankwise::runtime
