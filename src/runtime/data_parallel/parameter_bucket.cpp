#include "runtime/data_parallel/parameter_bucket.hpp"

namespace rankwise::runtime {
namespace {

void resize_storage(const at::Tensor& tensor, size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  const c10::DeviceGuard guard(tensor.device());
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

ParameterBucket::ParameterBucket(const FlatShard& flat, at::ScalarType compute)
    : flat_(flat), accumulators_(flat.members().size(), WeakNode(decltype(std::declval<WeakNode>().lock())())) {
  const at::TensorOptions options = flat.members().front().shard.options();
  if (flat.is_sharded() || compute != options.dtype()) {
    whole_ = at::empty({flat.size()}, options.dtype(compute));
    resize_storage(whole_, 0);
  }
}

void ParameterBucket::prefetch() {
  if (!whole_.defined() || whole_.storage().nbytes() > 0 || users_ > 0 || all_gather_) {
    return;
  }
  for (const FlatShard::Member& member : flat_.members()) {
    TORCH_CHECK(member.block->tensor.is_alias_of(member.shard), member.name,
                " was given other memory after it was wrapped; move or convert the model before that");
  }
  const NoGradScope no_grad;
  resize_storage(whole_, whole_.nbytes());
  // An alias with its own version counter, or autograd would take the writes for changes to a saved tensor.
  const at::Tensor whole = whole_.variable_data();
  if (!flat_.is_sharded()) {
    for (const FlatShard::Member& member : flat_.members()) {
      whole.narrow(0, member.offset, member.shard.numel()).copy_(member.shard.view(-1));
    }
    return;
  }
  const Group& group = flat_.mesh().fsdp;
  std::vector<Tensors> parts{whole.split_with_sizes(flat_.shard_sizes())};
  Tensors own = flat_.storage();
  if (own.front().dtype() != whole.dtype()) {
    own.front() = parts.front()[group->getRank()].copy_(own.front());
  }
  all_gather_ = group->allgather(parts, own);
}

void ParameterBucket::wait_for_all_gather() {
  if (all_gather_) {
    std::exchange(all_gather_, {})->wait();
  }
}

void ParameterBucket::gather() {
  prefetch();
  wait_for_all_gather();
  if (users_++ == 0 && whole_.defined()) {
    const NoGradScope no_grad;
    for (size_t i = 0; const FlatShard::Member& member : flat_.members()) {
      const Block& block = *member.block;
      block.tensor.set_data(whole_.narrow(0, member.offset, c10::multiply_integers(block.shape)).view(block.shape));
      torch::autograd::impl::set_grad_accumulator(block.tensor, accumulators_[i++]);
    }
  }
}

void ParameterBucket::release() {
  if (--users_ == 0 && whole_.defined()) {
    const NoGradScope no_grad;
    for (size_t i = 0; i < accumulators_.size(); ++i) {
      if (const at::Tensor& tensor = flat_.members()[i].block->tensor; owns_storage_of(tensor)) {
        accumulators_[i] = WeakNode(torch::autograd::impl::try_get_grad_accumulator(tensor));
        tensor.set_data(flat_.members()[i].shard);
      }
    }
    free_if_unused();
  }
}

void ParameterBucket::release_all() {
  users_ = 1;
  release();
}

void ParameterBucket::free_if_unused() {
  if (users_ == 0 && whole_.defined()) {
    wait_for_all_gather();
    resize_storage(whole_, 0);
  }
}

}  // namespace rankwise::runtime
