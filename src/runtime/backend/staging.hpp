#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "runtime/backend/shm/call.hpp"

namespace rankwise::comm {

/// While it lives, this thread's ATen calls are hidden from autograd, autocast, dispatch modes and profilers. A call
/// may be run by any thread, and must not depend on what that thread has switched on.
class Unobserved {
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard records_;
};

/// A tensor's elements as one run of bytes on the engine's device, in the order of their indices. Where the tensor is
/// such a run already, there is no copy.
class Staged {
 public:
  enum class Use : std::uint8_t { kRead, kWrite, kReadWrite };

  Staged(const at::Tensor& tensor, Use use, c10::Device device, at::ScalarType dtype);

  [[nodiscard]] shm::Bytes bytes() const { return bytes_; }

  /// Makes the bytes a copy, for an input that an output would overwrite.
  void detach(c10::Device device);

  void write_back() const;

 private:
  void use_copy(at::Tensor copy);

  at::Tensor tensor_;
  at::Tensor copy_;
  shm::Bytes bytes_;
};

/// A tensor over bytes that it does not own.
at::Tensor as_tensor(shm::Bytes bytes, c10::Device device, at::ScalarType dtype = at::kByte);

shm::Bytes bytes_of(const at::Tensor& contiguous);

}  // namespace rankwise::comm
