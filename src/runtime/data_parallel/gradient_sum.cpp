#include "runtime/data_parallel/gradient_sum.hpp"

#include <bit>

#include "runtime/backend/tensor_reduce.hpp"

namespace rankwise::runtime {

std::int64_t microbatch_at(std::int64_t local_index, const MeshContext& mesh) {
  const std::int64_t first = mesh.dp->getRank() * (mesh.options.microbatches / mesh.dp->getSize());
  return first + (local_index * mesh.fsdp->getSize()) + mesh.fsdp->getRank();
}

GradientSum::GradientSum(const MeshContext& mesh, Sizes shard_sizes)
    : fsdp_(mesh.fsdp), shard_sizes_(std::move(shard_sizes)), sum_(mesh.dp, mesh.options.microbatches) {}

void GradientSum::start_reduce_scatter(at::Tensor gradient) {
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

void GradientSum::wait_reduce_scatter() {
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

void GradientSum::start_all_reduce() {
  if (!total_) {
    wait_reduce_scatter();
    total_ = sum_.start_all_reduce();
  }
}

at::Tensor GradientSum::wait() {
  start_all_reduce();
  return std::move(*total_).wait();
}

}  // namespace rankwise::runtime
