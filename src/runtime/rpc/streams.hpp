#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <span>

#include "rankwise/detail/rpc_codec.hpp"

// Orders remote calls with an accelerator's streams.
namespace rankwise::runtime {

using Devices = std::vector<c10::Device>;

/// Events in some streams, after which some tensors are written. Empty on the CPU. Thread-safe.
class ReadyEvents {
 public:
  ReadyEvents() = default;

  /// Records an event in this thread's current stream on each of `devices`, and on the tensors' devices.
  ReadyEvents(Devices devices, std::span<const at::Tensor> tensors);

  /// Covers the tensors in `value`, which can be found only if its type is sendable.
  ReadyEvents(Devices devices, const AnyValue& value);

  [[nodiscard]] bool is_empty() const { return !recorded_; }

  /// Makes this thread's current streams wait for the events, and keeps the tensors' memory from reuse until those
  /// streams are done with it. Does not block.
  void order_current_streams() const;

  /// Blocks until the events have happened.
  void synchronize() const;

 private:
  struct Recorded {
    std::vector<c10::Event> events;
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  };

  std::shared_ptr<const Recorded> recorded_;
};

/// While the guard lives, this thread's current stream on each device is one from PyTorch's pool, so that calls wait
/// neither for the program's own streams nor, as a rule, for each other.
[[nodiscard]] c10::MultiStreamGuard side_streams(const Devices& devices);

/// A copy with no autograd history, made on the current streams. It blocks only if `device` is the CPU.
at::Tensor copy_to(c10::Device device, const at::Tensor& tensor);

}  // namespace rankwise::runtime
