#pragma once

#include <map>
#include <span>

#include "runtime/mesh/context.hpp"

namespace rankwise::runtime {

inline std::int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

/// Makes a step's changes to buffers, such as running statistics, the same at every layout. Each microbatch starts from
/// the step's first values. A floating buffer then becomes the mean of the results, and any other takes microbatch 0's.
class BufferChanges {
 public:
  BufferChanges(Tensors buffers, const MeshContext& mesh) : mesh_(mesh) {
    for (at::Tensor& buffer : buffers) {
      at::Tensor initial = buffer.detach().clone();
      buffers_.push_back({std::move(buffer), std::move(initial)});
    }
  }

  /// Stores the buffers' values after the microbatch, and restores the initial ones. Returns the buffers that changed.
  // BatchNorm writes its statistics without advancing their version, so the bytes are compared.
  Tensors record(std::int64_t microbatch) {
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

  /// Runs a delayed backward pass with the buffers as the microbatch left them.
  void replay(std::int64_t microbatch, const std::function<void()>& body) {
    for (const Buffer& buffer : buffers_) {
      buffer.changed ? void(buffer.tensor.variable_data().copy_(buffer.results.at(microbatch))) : void();
      set_version(buffer.tensor, buffer.versions.at(microbatch));
    }
    body();
    for (const Buffer& buffer : buffers_) {
      buffer.changed ? void(buffer.tensor.variable_data().copy_(buffer.initial)) : void();
    }
  }

  /// Appends 1 for each buffer that changed on this rank, and 0 for the others.
  void append_flags(std::vector<double>& flags) const {
    std::ranges::transform(buffers_, std::back_inserter(flags), &Buffer::changed);
  }

  /// Sets the buffers' final values. Removes this object's flags, summed over all ranks, from the front of `flags`.
  void apply(std::span<const double>& flags) {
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

 private:
  struct Buffer {
    at::Tensor tensor;
    at::Tensor initial;
    std::map<std::int64_t, at::Tensor> results{};
    std::map<std::int64_t, std::int64_t> versions{};
    bool changed = false;
  };

  static at::Tensor bytes_of(const at::Tensor& tensor) { return tensor.contiguous().view(-1).view(at::kByte); }

  /// Autograd rejects a saved tensor whose version has changed since it was saved.
  static void set_version(const at::Tensor& tensor, std::int64_t version) {
    if (version != version_of(tensor)) {
      c10::VariableVersion(tensor.unsafeGetTensorImpl()->version_counter()).set_version(version);
    }
  }

  std::vector<Buffer> buffers_;
  const MeshContext& mesh_;
};

}  // namespace rankwise::runtime
