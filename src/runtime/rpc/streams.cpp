#include "runtime/rpc/streams.hpp"

#include <ATen/ops/empty_like.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "runtime/backend/staging.hpp"

namespace rankwise::rpc {
namespace {

using c10::impl::VirtualGuardImpl;

c10::Stream current_stream(c10::Device device) { return VirtualGuardImpl(device.type()).getStream(device); }

std::vector<c10::Stream> from_pool(const Devices& devices) {
  std::vector<c10::Stream> streams;
  for (const c10::Device device : devices) {
    streams.push_back(VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/false));
  }
  return streams;
}

std::vector<at::Tensor> tensors_in(const tensor::Value& value) {
  Parcel parcel{.skips_bytes = true};
  if (value.put != nullptr) {
    value.put(parcel, value.object.get());
  }
  return std::move(parcel.tensors);
}

}  // namespace

Ready::Ready(Devices devices, std::span<const at::Tensor> tensors) {
  Marks marks;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() || tensor.is_meta()) {
      continue;
    }
    if (std::ranges::count(devices, tensor.device()) == 0) {
      devices.push_back(tensor.device());
    }
    if (tensor.has_storage()) {
      marks.storages.push_back(tensor.storage().getWeakStorageImpl());
    }
  }
  for (const c10::Device device : devices) {
    marks.events.emplace_back(device.type()).record(current_stream(device));
  }
  if (!devices.empty()) {
    marks_ = std::make_shared<const Marks>(std::move(marks));
  }
}

Ready::Ready(Devices devices, const tensor::Value& value) : Ready(std::move(devices), tensors_in(value)) {}

void Ready::order_current_streams() const {
  if (!marks_) {
    return;
  }
  for (const c10::Event& event : marks_->events) {
    event.block(current_stream(event.device()));
  }
  for (const auto& weak : marks_->storages) {
    if (const c10::intrusive_ptr<c10::StorageImpl> storage = weak.lock()) {
      const c10::Device device = storage->device();
      VirtualGuardImpl(device.type()).recordDataPtrOnStream(storage->data_ptr(), current_stream(device));
    }
  }
}

void Ready::synchronize() const {
  if (marks_) {
    std::ranges::for_each(marks_->events, &c10::Event::synchronize);
  }
}

SideStreams::SideStreams(const Devices& devices) : guard_(from_pool(devices)) {}

at::Tensor copy_to(c10::Device device, const at::Tensor& tensor) {
  const comm::Unobserved unobserved;
  return at::empty_like(tensor, tensor.options().device(device)).copy_(tensor, /*non_blocking=*/!device.is_cpu());
}

}  // namespace rankwise::rpc
