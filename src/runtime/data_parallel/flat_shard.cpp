#include "runtime/data_parallel/flat_shard.hpp"

#include "runtime/backend/partial_sum.hpp"

namespace rankwise::runtime {

FlatShard::FlatShard(std::vector<Member> members, std::shared_ptr<MeshContext> mesh)
    : mesh_(std::move(mesh)), members_(std::move(members)) {
  for (Member& member : members_) {
    member.offset = aligned_chunks(size_) * kShardAlignment;
    size_ = member.offset + member.block->tensor.numel();
  }
  Sizes bounds{0};
  for (const std::int64_t chunks : even_split(aligned_chunks(size_), mesh_->fsdp->getSize())) {
    shard_sizes_.push_back(std::min(chunks * kShardAlignment, size_ - bounds.back()));
    bounds.push_back(bounds.back() + shard_sizes_.back());
  }
  shard_begin_ = bounds[mesh_->fsdp->getRank()];
  if (is_sharded()) {
    shard_ = members_.front().block->tensor.new_zeros({shard_sizes_[mesh_->fsdp->getRank()]});
  }
  for (Member& member : members_) {
    member.shard = member.block->tensor.variable_data().contiguous();
    member.shard_shape = member.shard.sizes().vec();
    if (is_sharded()) {
      shard(member, bounds);
    }
    member.block->tensor.mutable_grad().reset();
    member.block->tensor.set_data(member.shard);
    member.parameter->record_initial_version();
  }
}

void FlatShard::shard(Member& member, const Sizes& bounds) {
  const int rank = mesh_->fsdp->getRank();
  Block& block = *member.block;
  const auto within = [&](size_t bound) {
    return std::clamp<std::int64_t>(bounds[bound] - member.offset, 0, block.tensor.numel());
  };
  for (size_t peer = 0; peer < shard_sizes_.size(); ++peer) {
    block.shards.push_back(within(peer + 1) - within(peer));
  }
  block.begin = within(rank);
  // The number of dimensions is kept, since programs use it to tell matrices from biases for weight decay.
  member.shard_shape.assign(std::max<size_t>(block.shape.size(), 1), 1);
  member.shard_shape.front() = block.shards[rank];
  const at::Tensor own = member.shard.view(-1).narrow(0, block.begin, block.shards[rank]);
  member.shard = view_of(member, shard_).copy_(own.view(member.shard_shape));
}

at::Tensor FlatShard::view_of(const Member& member, const at::Tensor& local) const {
  const auto begin = std::clamp<std::int64_t>(member.offset - shard_begin_, 0, shard_sizes_[mesh_->fsdp->getRank()]);
  return local.narrow(0, begin, c10::multiply_integers(member.shard_shape)).view(member.shard_shape);
}

Tensors FlatShard::storage() const {
  return is_sharded() ? Tensors{shard_} : c10::fmap(members_, [](const Member& member) { return member.shard; });
}

void FlatShard::free() {
  is_freed_ = true;
  shard_.reset();
  for (Member& member : members_) {
    member.shard = member.shard.new_empty({0});
    member.block->tensor.set_data(member.shard);
  }
}

void FlatShard::allocate() {
  is_freed_ = false;
  if (is_sharded()) {
    shard_ = members_.front().shard.new_empty({shard_sizes_[mesh_->fsdp->getRank()]});
  }
  for (Member& member : members_) {
    member.shard = is_sharded() ? view_of(member, shard_) : member.shard.new_empty(member.shard_shape);
    member.block->tensor.set_data(member.shard);
  }
}

}  // namespace rankwise::runtime
