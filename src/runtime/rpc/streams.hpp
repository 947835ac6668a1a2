#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <span>

#include "rankwise/detail/rpc_codec.hpp"

namespace rankwise::rpc {

using Devices = std::vector<c10::Device>;

/// A point in some streams, after which some tensors are written. Empty on the CPU. Thread-safe.
class Ready {
 public:
  Ready() = default;

  /// After what this thread's current streams have been given so far, on `devices` and on those of the tensors.
  Ready(Devices devices, std::span<const at::Tensor> tensors);

  /// The same for the tensors in a value. They cannot be found in one whose type cannot travel.
  Ready(Devices devices, const Value& value);

  [[nodiscard]] bool is_empty() const { return !marks_; }

  /// Puts this thread's current streams behind that point, and keeps the tensors' memory from reuse until they are
  /// done with it. Does not block.
  void order_current_streams() const;

  /// Blocks until that point is reached.
  void synchronize() const;

 private:
  struct Marks {
    std::vector<c10::Event> events;
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  };

  std::shared_ptr<const Marks> marks_;
};

/// While it lives, this thread's current stream on each device is one from PyTorch's pool, so that calls wait neither
/// for the program's own streams nor, as a rule, for each other.
class SideStreams {
 public:
  explicit SideStreams(const Devices& devices);

 private:
  c10::MultiStreamGuard guard_;
};

/// A copy with no autograd history, made on the current streams. It blocks only if `device` is the CPU.
at::Tensor copy_to(c10::Device device, const at::Tensor& tensor);

}  // namespace rankwise::rpc
