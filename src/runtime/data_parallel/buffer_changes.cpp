#include "runtime/trainer/buffers.hpp"

#include "runtime/trainer/exchange.hpp"

namespace rankwise::parallel {
namespace {

at::Tensor bytes_of(const at::Tensor& tensor) { return tensor.contiguous().view(-1).view(at::kByte); }

std::int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

/// Autograd refuses a saved tensor unless it has the version that it had then.
void set_version(const at::Tensor& tensor, std::int64_t version) {
  if (version != version_of(tensor)) {
    c10::VariableVersion(tensor.unsafeGetTensorImpl()->version_counter()).set_version(version);
  }
}

}  // namespace

BufferChanges::BufferChanges(Tensors buffers, const Context& mesh) : mesh_(mesh) {
  for (at::Tensor& buffer : buffers) {
    at::Tensor first = buffer.detach().clone();
    buffers_.push_back({std::move(buffer), std::move(first)});
  }
}

// BatchNorm writes its statistics without advancing their version, so the bytes are compared.
Tensors BufferChanges::take(std::int64_t microbatch) {
  Tensors all_changed;
  for (Buffer& buffer : buffers_) {
    const at::Tensor now = buffer.tensor.variable_data();
    const bool changed = !at::equal(bytes_of(now), bytes_of(buffer.first));
    buffer.versions.emplace(microbatch, version_of(buffer.tensor));
    buffer.results.emplace(microbatch, changed ? now.clone() : buffer.first);
    if (changed) {
      now.copy_(buffer.first);
      buffer.changed = true;
      all_changed.push_back(buffer.tensor);
    }
  }
  return all_changed;
}

void BufferChanges::revisit(std::int64_t microbatch, const std::function<void()>& body) {
  for (const Buffer& buffer : buffers_) {
    buffer.changed ? void(buffer.tensor.variable_data().copy_(buffer.results.at(microbatch))) : void();
    set_version(buffer.tensor, buffer.versions.at(microbatch));
  }
  body();
  for (const Buffer& buffer : buffers_) {
    buffer.changed ? void(buffer.tensor.variable_data().copy_(buffer.first)) : void();
  }
}

void BufferChanges::report(std::vector<double>& flags) const {
  std::ranges::transform(buffers_, std::back_inserter(flags), &Buffer::changed);
}

void BufferChanges::apply(std::span<const double>& flags) {
  for (const Buffer& buffer : buffers_) {
    if (std::exchange(flags, flags.subspan(1)).front() == 0) {
      continue;
    }
    Sizes shape = buffer.first.sizes().vec();
    shape.insert(shape.begin(), mesh_.options.microbatches);
    const at::Tensor all = buffer.first.new_zeros(shape);
    for (const auto& [microbatch, result] : buffer.results) {
      all[microbatch].copy_(result);
    }
    all_reduce(mesh_.fsdp, all);
    all_reduce(mesh_.dp, all);
    buffer.tensor.variable_data().copy_(all.is_floating_point() ? all.mean(0) : all[0]);
  }
}

}  // namespace rankwise::parallel
