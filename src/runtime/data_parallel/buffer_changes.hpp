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
  BufferChanges(Tensors buffers, const MeshContext& mesh);

  /// Stores the buffers' values after the microbatch, and restores the initial ones. Returns the buffers that changed.
  Tensors record(std::int64_t microbatch);

  /// Runs a delayed backward pass with the buffers as the microbatch left them.
  void replay(std::int64_t microbatch, const std::function<void()>& body);

  /// Appends 1 for each buffer that changed on this rank, and 0 for the others.
  void append_flags(std::vector<double>& flags) const;

  /// Sets the buffers' final values. Removes this object's flags, summed over all ranks, from the front of `flags`.
  void apply(std::span<const double>& flags);

 private:
  struct Buffer {
    at::Tensor tensor;
    at::Tensor initial;
    std::map<std::int64_t, at::Tensor> results{};
    std::map<std::int64_t, std::int64_t> versions{};
    bool changed = false;
  };

  std::vector<Buffer> buffers_;
  const MeshContext& mesh_;
};

}  // namespace rankwise::runtime
