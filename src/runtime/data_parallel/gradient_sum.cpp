#include "runtime/trainer/reduction.hpp"

#include <bit>

#include "runtime/backend/fold.hpp"

namespace rankwise::parallel {

std::int64_t microbatch_at(std::int64_t turn, const Context& mesh) {
  const std::int64_t first = mesh.dp->getRank() * (mesh.options.microbatches / mesh.dp->getSize());
  return first + (turn * mesh.fsdp->getSize()) + mesh.fsdp->getRank();
}

Reduction::Reduction(const Context& mesh, Sizes shares)
    : shards_(mesh.fsdp), shares_(std::move(shares)), sum_(mesh.dp, mesh.options.microbatches) {}

void Reduction::submit(at::Tensor gradient) {
  const int ranks = shards_->getSize();
  if (ranks == 1) {
    return sum_.add(std::move(gradient));
  }
  settle();
  const std::int64_t own = shares_[shards_->getRank()];
  // The backend's tree over the ranks serves only if it is a subtree of the step's, and is not rounded at its root.
  incoming_is_summed_ = std::has_single_bit(static_cast<unsigned>(ranks)) &&
                        comm::widened(gradient.scalar_type()) == gradient.scalar_type();
  if (incoming_is_summed_) {
    Tensors outputs{gradient.new_empty({own})};
    std::vector<Tensors> parts{gradient.split_with_sizes(shares_)};
    incoming_ = {outputs.front(), shards_->reduce_scatter(outputs, parts)};
  } else {
    at::Tensor leaves = gradient.new_empty({ranks * own});
    Sizes received(ranks, own);
    incoming_ = {leaves, shards_->alltoall_base(leaves, gradient, received, shares_)};
  }
}

void Reduction::settle() {
  if (!incoming_.work) {
    return;
  }
  at::Tensor arrived = std::move(incoming_).wait();
  const int ranks = shards_->getSize();
  if (incoming_is_summed_) {
    return sum_.add(std::move(arrived), ranks);
  }
  for (at::Tensor& leaf : arrived.view({ranks, arrived.numel() / ranks}).unbind()) {
    sum_.add(std::move(leaf));
  }
  sum_.detach();
}

void Reduction::combine_replicas() {
  if (!total_) {
    settle();
    total_ = sum_.start_all_reduce();
  }
}

at::Tensor Reduction::finish() {
  combine_replicas();
  return std::move(*total_).wait();
}

}  // namespace rankwise::parallel
