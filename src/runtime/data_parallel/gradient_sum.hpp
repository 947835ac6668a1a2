#pragma once

#include <bit>

#include "runtime/backend/partial_sum.hpp"
#include "runtime/backend/tensor_reduce.hpp"
#include "runtime/mesh/context.hpp"

namespace rankwise::runtime {

/// The index within the step of this rank's microbatch `local_index`. Each replica has a run of microbatches, which its
/// ranks along "fsdp" take round-robin. So each backward pass brings a shard's owner consecutive leaves of the step's
/// tree, and no rank keeps a whole gradient from one pass to the next.
inline std::int64_t microbatch_at(std::int64_t local_index, const MeshContext& mesh) {
  const std::int64_t first = mesh.dp->getRank() * (mesh.options.microbatches / mesh.dp->getSize());
  return first + (local_index * mesh.fsdp->getSize()) + mesh.fsdp->getRank();
}

/// Sums one bucket's gradients over a step's microbatches, into this rank's shard.
class GradientSum {
 public:
  GradientSum(const MeshContext& mesh, Sizes shard_sizes)
      : fsdp_(mesh.fsdp), shard_sizes_(std::move(shard_sizes)), sum_(mesh.dp, mesh.options.microbatches) {}

  /// Starts sending one microbatch's gradient to the shards' owners along "fsdp".
  void start_reduce_scatter(at::Tensor gradient) {
    const int ranks = fsdp_->getSize();
    if (ranks == 1) {
      return sum_.add(std::move(gradient));
    }
    wait_reduce_scatter();
    const std::int64_t own = shard_sizes_[fsdp_->getRank()];
    // The backend's tree over the ranks can be used only if it is a subtree of the step's, and its root is not rounded.
    incoming_is_summed_ =
        std::has_single_bit(static_cast<unsigned>(ranks)) && widened(gradient.scalar_type()) == gradient.scalar_type();
    if (incoming_is_summed_) {
      Tensors outputs{gradient.new_empty({own})};
      std::vector<Tensors> parts{gradient.split_with_sizes(shard_sizes_)};
      incoming_ = {outputs.front(), fsdp_->reduce_scatter(outputs, parts)};
    } else {
      at::Tensor leaves = gradient.new_empty({ranks * own});
      Sizes received(ranks, own);
      incoming_ = {leaves, fsdp_->alltoall_base(leaves, gradient, received, shard_sizes_)};
    }
  }

  /// Adds the parts that have arrived to the sum, and frees the gradient.
  void wait_reduce_scatter() {
    if (!incoming_.work) {
      return;
    }
    at::Tensor arrived = std::move(incoming_).wait();
    const int ranks = fsdp_->getSize();
    if (incoming_is_summed_) {
      return sum_.add(std::move(arrived), ranks);
    }
    for (at::Tensor& leaf : arrived.view({ranks, arrived.numel() / ranks}).unbind()) {
      sum_.add(std::move(leaf));
    }
    sum_.detach();
  }

  /// After the last microbatch, starts the sum along "dp". All ranks must start their buckets' sums in one order.
  void start_all_reduce() {
    if (!total_) {
      wait_reduce_scatter();
      total_ = sum_.start_all_reduce();
    }
  }

  /// The sum, in float32 or wider.
  [[nodiscard]] at::Tensor wait() {
    start_all_reduce();
    return std::move(*total_).wait();
  }

 private:
  Group fsdp_;
  Sizes shard_sizes_;
  PartialSum sum_;
  PartialSum::Pending incoming_;
  bool incoming_is_summed_ = false;
  std::optional<PartialSum::Pending> total_;
};

}  // namespace rankwise::runtime
