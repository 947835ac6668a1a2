#pragma once

#include <map>
#include <span>

#include "runtime/trainer/context.hpp"

namespace rankwise::parallel {

/// Makes a step's changes to buffers, such as running statistics, the same at every layout. Each microbatch starts from
/// the step's first values. A floating buffer then becomes the mean of the results, and any other takes microbatch 0's.
class BufferChanges {
 public:
  BufferChanges(Tensors buffers, const Context& mesh);

  /// Keeps what the microbatch has made of the buffers, and puts the first values back. Returns those that changed.
  Tensors take(std::int64_t microbatch);

  /// Runs a backward pass that was put off, with the buffers as the microbatch had left them.
  void revisit(std::int64_t microbatch, const std::function<void()>& body);

  /// For each buffer, 1 if it changed on this rank.
  void report(std::vector<double>& flags) const;

  /// Consumes its own part of `flags`, which are those of all ranks, summed.
  void apply(std::span<const double>& flags);

 private:
  struct Buffer {
    at::Tensor tensor;
    at::Tensor first;
    std::map<std::int64_t, at::Tensor> results{};
    std::map<std::int64_t, std::int64_t> versions{};
    bool changed = false;
  };

  std::vector<Buffer> buffers_;
  const Context& mesh_;
};

}  // namespace rankwise::parallel
