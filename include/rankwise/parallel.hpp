#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "rankwise/mark.hpp"
#include "rankwise/wrapper.hpp"

// Each wrapper takes a module holder, a shared_ptr to a module, or another wrapper. It changes the module in place: it
// moves it to the mesh's device, and gives it the first rank's values. Wrap the inner modules first, and split before
// you shard. All ranks of the mesh must wrap, and then call, the same modules in the same order.
namespace rankwise {

/// Mixed precision. The optimizer keeps the dtype that the parameters were made with.
struct Precision {
  std::optional<at::ScalarType> parameters{};  ///< The dtype of both passes, and of floating inputs.
  std::optional<at::ScalarType> reduction{};   ///< The dtype in which gradients are sent. Sums are float32 or wider.
  std::optional<at::ScalarType> buffers{};
};

struct ShardOptions {
  Precision precision{};
  /// If false, the parameters stay gathered until the backward pass.
  bool reshard_after_forward = true;
  /// Small parameters are gathered and reduced together, in buckets of about this size.
  std::int64_t bucket_bytes = std::int64_t{1} << 20U;
};

namespace runtime {
struct LinearCut;
}  // namespace runtime

/// How `parallelize` cuts one torch::nn::Linear.
class Style {
 public:
  /// Cuts by output features. A fused layer, such as gate and up, has several `parts`, each of which is cut.
  static Style columnwise(std::int64_t parts = 1) { return {false, parts, 0}; }
  /// Cuts by whole heads. Fused query, key and value are three `parts`.
  static Style by_heads(std::int64_t heads, std::int64_t parts = 1) { return {false, parts, heads}; }
  /// Cuts by input features.
  static Style rowwise() { return {true, 1, 0}; }

 private:
  friend struct runtime::LinearCut;
  Style(bool by_rows, std::int64_t parts, std::int64_t heads) : by_rows_(by_rows), parts_(parts), heads_(heads) {}

  bool by_rows_;
  std::int64_t parts_;
  std::int64_t heads_;
};

/// The style of each layer, by its name within the module. The module's own name is "".
using Plan = std::map<std::string, Style>;

namespace runtime {

void replicate(const AnyParallel& module, const ShardOptions& options);
void fully_shard(const AnyParallel& module, const ShardOptions& options);
void parallelize(const AnyParallel& module, const Plan& plan);
void sequence_parallel(const AnyParallel& module);

struct ParallelFactory {
  template <typename Module>
  static Parallel<Module> make(const std::shared_ptr<Module>& module, const Mesh& mesh) {
    return {module, mesh};
  }
};

template <typename Holder, typename Apply, typename... Options>
auto wrap(const Holder& module, const Mesh& mesh, Apply apply, const Options&... options) {
  if constexpr (requires { module.ptr(); }) {
    return wrap(module.ptr(), mesh, apply, options...);
  } else {
    auto wrapped = ParallelFactory::make(module, mesh);
    apply(wrapped, options...);
    return wrapped;
  }
}

}  // namespace runtime

/// Data parallelism: every rank along "dp" has the whole model. Train it with a Trainer.
[[nodiscard]] auto replicate(const auto& model, const Mesh& mesh, const ShardOptions& options = {}) {
  return runtime::wrap(model, mesh, runtime::replicate, options);
}

/// Shards along "fsdp", and replicates along "dp", the parameters that no inner wrapper has sharded. They are whole
/// only during this wrapper's calls, and otherwise shards of shape [n, 1, ...]. Wrap each layer, then the model.
[[nodiscard]] auto fully_shard(const auto& module, const Mesh& mesh, const ShardOptions& options = {}) {
  return runtime::wrap(module, mesh, runtime::fully_shard, options);
}

/// Tensor parallelism along "tp". The module's `forward` runs once for each of this rank's blocks, with that block's
/// weights in the planned layers. It must return the row-wise layer's result, which is summed over the blocks; with no
/// such layer, the results are joined along the last dimension. The first call tests that the module can be cut so.
[[nodiscard]] auto parallelize(const auto& module, const Mesh& mesh, const Plan& plan) {
  return runtime::wrap(module, mesh, runtime::parallelize, plan);
}

/// Wraps a module that treats each token alone, such as LayerNorm or Dropout. The module runs once for each block of
/// the sequence, which is the dimension before the last.
[[nodiscard]] auto sequence_parallel(const auto& module, const Mesh& mesh) {
  return runtime::wrap(module, mesh, runtime::sequence_parallel);
}

/// Cuts the embedding table by rows along "tp".
[[nodiscard]] Parallel<torch::nn::EmbeddingImpl> vocabulary_parallel(const torch::nn::Embedding& embedding,
                                                                     const Mesh& mesh);

// In the next two, `head` is a column-wise Linear or a vocabulary-parallel Embedding. Their results are not split.

/// The mean loss over the targets that are not `ignore_index`. No rank ever has all the logits.
[[nodiscard]] at::Tensor cross_entropy(const AnyParallel& head, const at::Tensor& hidden, const at::Tensor& targets,
                                       std::int64_t ignore_index = -100);
[[nodiscard]] at::Tensor logits(const AnyParallel& head, const at::Tensor& hidden);

// Convert a whole sequence to this rank's part, and back. Both do nothing without MeshOptions::sequence_parallel.
[[nodiscard]] at::Tensor split_sequence(const at::Tensor& whole, const Mesh& mesh);
[[nodiscard]] at::Tensor gather_sequence(const at::Tensor& part, const Mesh& mesh);

}  // namespace rankwise
