#pragma once

#include <torch/csrc/autograd/function.h>

#include "runtime/data_parallel/flat_shard.hpp"

namespace rankwise::runtime {

/// FSDP and mixed precision: gives the blocks of a FlatShard their whole values, in the dtype of the passes, from the
/// first `gather` to the last `release`. Blocks that are neither sharded nor converted are left alone.
class ParameterBucket {
 public:
  ParameterBucket(const FlatShard& flat, at::ScalarType compute);

  /// Starts the all-gather that `gather` waits for.
  void prefetch();
  void gather();
  void release();
  void free_if_unused();  ///< Undoes a `prefetch` that no `gather` has followed.
  void release_all();

  [[nodiscard]] bool is_gathered() const { return users_ > 0; }
  [[nodiscard]] bool is_whole() const { return !whole_.defined() || is_gathered(); }

  /// Whether `tensor` lies in the memory that the last `release` frees.
  [[nodiscard]] bool owns_storage_of(const at::Tensor& tensor) const {
    return whole_.defined() && tensor.has_storage() && tensor.is_alias_of(whole_);
  }

 private:
  using WeakNode = decltype(torch::autograd::AutogradMeta::grad_accumulator_);

  void wait_for_all_gather();

  const FlatShard& flat_;
  /// The gathered values, or undefined if the passes use the optimizer's own tensors. Autograd keeps views of this
  /// tensor from the forward pass to the backward, so only its storage is freed and allocated again.
  at::Tensor whole_;
  /// Each block's gradient accumulator. A change of dtype makes autograd drop it, and a second accumulator would add
  /// the gradients in another order.
  std::vector<WeakNode> accumulators_;
  c10::intrusive_ptr<c10d::Work> all_gather_;
  int users_ = 0;
};

}  // namespace rankwise::runtime
