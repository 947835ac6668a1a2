#include "runtime/rpc/streams.hpp"

#include <ATen/core/functional.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/backend/staging.hpp"

namespace rankwise::runtime {
namespace {

using c10::impl::VirtualGuardImpl;

c10::Stream from_pool(c10::Device device) {
  return VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/false);
}

std::vector<at::Tensor> tensors_in(const AnyValue& value) {
  Payload payload{.skips_bytes = true};
  if (value.put != nullptr) {
    value.put(payload, value.object.get());
  }
  return std::move(payload.tensors);
}

}  // namespace

ReadyEvents::ReadyEvents(Devices devices, std::span<const at::Tensor> tensors) {
  Recorded recorded;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() || tensor.is_meta()) {
      continue;
    }
    if (std::ranges::count(devices, tensor.device()) == 0) {
      devices.push_back(tensor.device());
    }
    if (tensor.has_storage()) {
      recorded.storages.push_back(tensor.storage().getWeakStorageImpl());
    }
  }
  for (const c10::Device device : devices) {
    recorded.events.emplace_back(device.type()).record(current_stream(device));
  }
  if (!devices.empty()) {
    recorded_ = std::make_shared<const Recorded>(std::move(recorded));
  }
}

ReadyEvents::ReadyEvents(Devices devices, const AnyValue& value) : ReadyEvents(std::move(devices), tensors_in(value)) {}

void ReadyEvents::order_current_streams() const {
  if (!recorded_) {
    return;
  }
  for (const c10::Event& event : recorded_->events) {
    event.block(current_stream(event.device()));
  }
  for (const auto& weak : recorded_->storages) {
    if (const c10::intrusive_ptr<c10::StorageImpl> storage = weak.lock()) {
      const c10::Device device = storage->device();
      VirtualGuardImpl(device.type()).recordDataPtrOnStream(storage->data_ptr(), current_stream(device));
    }
  }
}

void ReadyEvents::synchronize() const {
  if (recorded_) {
    std::ranges::for_each(recorded_->events, &c10::Event::synchronize);
  }
}

c10::MultiStreamGuard side_streams(const Devices& devices) {
  return c10::MultiStreamGuard(c10::fmap(devices, &from_pool));
}

at::Tensor copy_to(c10::Device device, const at::Tensor& tensor) {
  const PlainDispatchGuard plain_dispatch;
  return at::empty_like(tensor, tensor.options().device(device)).copy_(tensor, /*non_blocking=*/!device.is_cpu());
}

}  // namespace rankwise::runtime
