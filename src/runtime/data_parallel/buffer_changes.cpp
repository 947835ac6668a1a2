#include "runtime/data_parallel/buffer_changes.hpp"

namespace rankwise::runtime {
namespace {

at::Tensor bytes_of(const at::Tensor& tensor) { return tensor.contiguous().view(-1).view(at::kByte); }

/// Autograd rejects a saved tensor whose version has changed since it was saved.
void set_version(const at::Tensor& tensor, std::int64_t version) {
  if (version != version_of(tensor)) {
    c10::VariableVersion(tensor.unsafeGetTensorImpl()->version_counter()).set_version(version);
  }
}

}  // namespace

BufferChanges::BufferChanges(Tensors buffers, const MeshContext& mesh) : mesh_(mesh) {
  for (at::Tensor& buffer : buffers) {
    at::Tensor initial = buffer.detach().clone();
    buffers_.push_back({std::move(buffer), std::move(initial)});
  }
}

// BatchNorm writes its statistics without advancing their version, so the bytes are compared.
Tensors BufferChanges::record(std::int64_t microbatch) {
  Tensors all_changed;
  for (Buffer& buffer : buffers_) {
    const at::Tensor now = buffer.tensor.variable_data();
    const bool changed = !at::equal(bytes_of(now), bytes_of(buffer.initial));
    buffer.versions.emplace(microbatch, version_of(buffer.tensor));
    buffer.results.emplace(microbatch, changed ? now.clone() : buffer.initial);
    if (changed) {
      now.copy_(buffer.initial);
      buffer.changed = true;
      all_changed.push_back(buffer.tensor);
    }
  }
  return all_changed;
}

void BufferChanges::replay(std::int64_t microbatch, const std::function<void()>& body) {
  for (const Buffer& buffer : buffers_) {
    buffer.changed ? void(buffer.tensor.variable_data().copy_(buffer.results.at(microbatch))) : void();
    set_version(buffer.tensor, buffer.versions.at(microbatch));
  }
  body();
  for (const Buffer& buffer : buffers_) {
    buffer.changed ? void(buffer.tensor.variable_data().copy_(buffer.initial)) : void();
  }
}

void BufferChanges::append_flags(std::vector<double>& flags) const {
  std::ranges::transform(buffers_, std::back_inserter(flags), &Buffer::changed);
}

void BufferChanges::apply(std::span<const double>& flags) {
  for (const Buffer& buffer : buffers_) {
    if (std::exchange(flags, flags.subspan(1)).front() == 0) {
      continue;
    }
    Sizes shape = buffer.initial.sizes().vec();
    shape.insert(shape.begin(), mesh_.options.microbatches);
    const at::Tensor all = buffer.initial.new_zeros(shape);
    for (const auto& [microbatch, result] : buffer.results) {
      all[microbatch].copy_(result);
    }
    all_reduce(mesh_.fsdp, all);
    all_reduce(mesh_.dp, all);
    buffer.tensor.variable_data().copy_(all.is_floating_point() ? all.mean(0) : all[0]);
  }
}

}  // namespace rankwise::runtime
