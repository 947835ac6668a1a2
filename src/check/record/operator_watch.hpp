#pragma once

#include <ATen/record_function.h>

#include "tensor/aten/storages.hpp"

// What the watchers of ATen's operators share.
namespace rankwise::check {

using tensor::ByStorage;
using tensor::has_own_storage;
using tensor::storage_of;
using tensor::tensors_among;

/// A callback on the operators of all threads. It is registered when it is first switched on.
class OperatorCallback {
 public:
  explicit OperatorCallback(at::RecordFunctionCallback callback)
      : callback_(callback.scopes({at::RecordScope::FUNCTION})) {}

  void switch_to(bool is_on) {
    if (std::exchange(is_on_, is_on) == is_on) {
      return;
    }
    if (handle_ == at::INVALID_CALLBACK_HANDLE) {
      handle_ = at::addGlobalCallback(callback_);
    } else {
      is_on ? at::reenableCallback(handle_) : at::disableCallback(handle_);
    }
  }

 private:
  at::RecordFunctionCallback callback_;
  at::CallbackHandle handle_ = at::INVALID_CALLBACK_HANDLE;
  bool is_on_ = false;
};

}  // namespace rankwise::check
