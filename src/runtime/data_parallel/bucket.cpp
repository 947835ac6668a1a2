#include "runtime/trainer/bucket.hpp"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <set>

#include "runtime/trainer/exchange.hpp"

namespace rankwise::parallel {
namespace {

/// For work on parameters in the middle of a call, which may be under any mode.
struct PlainMode {
  c10::InferenceMode inference{false};
  at::NoGradGuard no_grad;
};

void resize_storage(const at::Tensor& tensor, size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  const c10::DeviceGuard guard(tensor.device());
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

class Bucket::Hook final : public torch::autograd::PostAccumulateGradHook {
 public:
  Hook(std::weak_ptr<Bucket> bucket, size_t slot) : bucket_(std::move(bucket)), slot_(slot) {}

  void operator()(const at::Tensor& /*tensor*/) override {
    if (const auto bucket = bucket_.lock()) {
      bucket->take_gradient(bucket->slots_[slot_]);
    }
  }

 private:
  std::weak_ptr<Bucket> bucket_;
  size_t slot_;
};

std::shared_ptr<Bucket> Bucket::make(const std::vector<Member>& members, at::ScalarType compute, at::ScalarType travel,
                                     std::shared_ptr<Context> mesh) {
  const PlainMode mode;
  auto bucket = std::make_shared<Bucket>();
  bucket->mesh_ = std::move(mesh);
  bucket->travel_ = travel;
  for (const Member& member : members) {
    torch::autograd::impl::set_post_acc_grad_hooks(member.piece->tensor,
                                                   std::make_unique<Hook>(bucket, bucket->slots_.size()));
    member.piece->bucket = bucket;
    bucket->slots_.push_back({member, granules_of(bucket->size_) * kGranule});
    bucket->size_ = bucket->slots_.back().offset + member.piece->tensor.numel();
  }
  const at::TensorOptions options = members.front().piece->tensor.options();
  bucket->shard();
  if (bucket->is_sharded() || compute != options.dtype()) {
    bucket->whole_ = at::empty({bucket->size_}, options.dtype(compute));
    resize_storage(bucket->whole_, 0);
  }
  return bucket;
}

void Bucket::shard() {
  const int rank = mesh_->fsdp->getRank();
  Sizes bounds{0};
  for (const std::int64_t granules : comm::even_split(granules_of(size_), mesh_->fsdp->getSize())) {
    shares_.push_back(std::min(granules * kGranule, size_ - bounds.back()));
    bounds.push_back(bounds.back() + shares_.back());
  }
  own_begin_ = bounds[rank];
  if (is_sharded()) {
    shard_ = slots_.front().piece->tensor.new_zeros({shares_[rank]});
  }
  for (Slot& slot : slots_) {
    Piece& piece = *slot.piece;
    slot.shard = piece.tensor.variable_data().contiguous();
    if (is_sharded()) {
      const auto within = [&](size_t bound) {
        return std::clamp<std::int64_t>(bounds[bound] - slot.offset, 0, piece.tensor.numel());
      };
      for (size_t peer = 0; peer < shares_.size(); ++peer) {
        piece.shards.push_back(within(peer + 1) - within(peer));
      }
      piece.begin = within(rank);
      const at::Tensor own = slot.shard.view(-1).narrow(0, piece.begin, piece.shards[rank]);
      // Programs tell matrices from biases by their number of dimensions, to choose a weight decay.
      Sizes shape(std::max<size_t>(piece.shape.size(), 1), 1);
      shape.front() = own.numel();
      slot.shard = shard_.narrow(0, place_in_shard(slot), own.numel()).copy_(own).view(shape);
    }
    slot.shard_shape = slot.shard.sizes().vec();
    piece.tensor.mutable_grad().reset();
    piece.tensor.set_data(slot.shard);
    slot.parameter->seal();
  }
}

std::int64_t Bucket::place_in_shard(const Slot& slot) const {
  return std::clamp<std::int64_t>(slot.offset - own_begin_, 0, shares_[mesh_->fsdp->getRank()]);
}

void Bucket::vacate() {
  const PlainMode mode;
  is_vacant_ = true;
  shard_.reset();
  for (Slot& slot : slots_) {
    slot.shard = slot.shard.new_empty({0});
    slot.piece->tensor.set_data(slot.shard);
  }
}

void Bucket::occupy() {
  is_vacant_ = false;
  if (is_sharded()) {
    shard_ = slots_.front().shard.new_empty({shares_[mesh_->fsdp->getRank()]});
  }
  for (Slot& slot : slots_) {
    const Sizes& shape = slot.shard_shape;
    slot.shard =
        is_sharded() ? shard_.narrow(0, place_in_shard(slot), shape.front()).view(shape) : slot.shard.new_empty(shape);
    slot.piece->tensor.set_data(slot.shard);
  }
}

Tensors Bucket::memory() const {
  Tensors tensors;
  std::ranges::transform(slots_, std::back_inserter(tensors), &Slot::shard);
  return is_sharded() ? Tensors{shard_} : tensors;
}

void Bucket::copy_across_stages(int from, int to) {
  const PlainMode mode;
  const int rank = mesh_->pp->getRank();
  if (from == to || (rank != from && rank != to)) {
    return;
  }
  if (is_vacant_) {
    occupy();
  }
  for (const at::Tensor& tensor : memory()) {
    Tensors one{tensor.variable_data()};
    (rank == from ? mesh_->pp->send(one, to, kTieTag) : mesh_->pp->recv(one, from, kTieTag))->wait();
  }
}

void Bucket::prefetch() {
  if (!whole_.defined() || whole_.storage().nbytes() > 0 || holds_ > 0 || gathering_) {
    return;
  }
  for (const Slot& slot : slots_) {
    TORCH_CHECK(slot.piece->tensor.is_alias_of(slot.shard), slot.name,
                " was given other memory after it was wrapped; move or convert the model before that");
  }
  const PlainMode mode;
  resize_storage(whole_, whole_.nbytes());
  // An alias with a version counter of its own, or autograd would take this for a change to what it has saved.
  const at::Tensor whole = whole_.variable_data();
  if (!is_sharded()) {
    for (const Slot& slot : slots_) {
      whole.narrow(0, slot.offset, slot.shard.numel()).copy_(slot.shard.view(-1));
    }
    return;
  }
  std::vector<Tensors> parts{whole.split_with_sizes(shares_)};
  Tensors own{shard_.dtype() == whole.dtype() ? shard_ : parts.front()[mesh_->fsdp->getRank()].copy_(shard_)};
  gathering_ = mesh_->fsdp->allgather(parts, own);
}

void Bucket::hold() {
  prefetch();
  if (gathering_) {
    std::exchange(gathering_, {})->wait();
  }
  if (holds_++ == 0 && whole_.defined()) {
    const PlainMode mode;
    for (const Slot& slot : slots_) {
      const Sizes& shape = slot.piece->shape;
      slot.piece->tensor.set_data(whole_.narrow(0, slot.offset, c10::multiply_integers(shape)).view(shape));
      torch::autograd::impl::set_grad_accumulator(slot.piece->tensor, slot.accumulator);
    }
  }
}

void Bucket::release() {
  if (--holds_ == 0 && whole_.defined()) {
    const PlainMode mode;
    for (Slot& slot : slots_) {
      if (backs(slot.piece->tensor)) {
        slot.accumulator = WeakNode(torch::autograd::impl::try_get_grad_accumulator(slot.piece->tensor));
        slot.piece->tensor.set_data(slot.shard);
      }
    }
    drop_unless_held();
  }
}

void Bucket::drop_unless_held() {
  if (holds_ == 0 && whole_.defined()) {
    if (gathering_) {
      std::exchange(gathering_, {})->wait();
    }
    resize_storage(whole_, 0);
  }
}

void Bucket::begin_step(const std::vector<int>& layers) {
  for (Slot& slot : slots_) {
    slot.piece->tensor.mutable_grad().reset();
    slot.used = false;
    for (const int layer : slot.piece->tensor.requires_grad() ? layers : std::vector<int>()) {
      reductions_.try_emplace(layer, *mesh_, shares_);
    }
  }
}

Reduction* Bucket::reduction(int layer) {
  const auto found = reductions_.find(layer);
  return found == reductions_.end() ? nullptr : &found->second;
}

void Bucket::begin_backward(int layer, std::function<void()> on_complete) {
  layer_ = layer;
  on_complete_ = std::move(on_complete);
  missing_ = std::ranges::count_if(slots_, [](const Slot& slot) { return slot.piece->tensor.requires_grad(); });
  submitted_ = reductions_.empty();
}

void Bucket::take_gradient(Slot& slot) {
  at::Tensor gradient = std::exchange(slot.piece->tensor.mutable_grad(), {});
  const std::map<int, int>& layers = slot.parameter->layers;
  TORCH_CHECK(layers.empty() || (!submitted_ && layers.contains(layer_)), slot.name,
              " got a gradient outside the layers that have it; list every module that a layer calls, and run no "
              "backward pass of your own");
  TORCH_CHECK(!reductions_.empty(), slot.name,
              " got a gradient outside Trainer::accumulate, where nothing would reduce it");
  TORCH_CHECK(!submitted_, slot.name, " got a gradient after its reduction had begun; return the loss to ",
              "Trainer::accumulate, and run no backward pass of your own");
  TORCH_CHECK(!whole_.defined() || holds_ > 0, slot.name, " was used outside the calls of the wrapper that shards it");
  gradient = gradient.is_sparse() ? gradient.to_dense() : gradient;
  missing_ -= slot.gradient.defined() ? 0 : 1;
  slot.gradient = slot.gradient.defined() ? slot.gradient + gradient : std::move(gradient);
  slot.used = true;
  if (is_complete()) {
    on_complete_();
  }
}

at::Tensor Bucket::pack_gradients() {
  if (slots_.size() == 1 && slots_.front().gradient.defined()) {
    return std::exchange(slots_.front().gradient, {}).to(travel_).contiguous().view(-1).variable_data();
  }
  at::Tensor packed = at::zeros({size_}, slots_.front().shard.options().dtype(travel_));
  for (Slot& slot : slots_) {
    if (const at::Tensor gradient = std::exchange(slot.gradient, {}); gradient.defined()) {
      packed.narrow(0, slot.offset, gradient.numel()).view(gradient.sizes()).copy_(gradient);
    }
  }
  return packed;
}

Reduction* Bucket::submit() {
  if (std::exchange(submitted_, true)) {
    return nullptr;
  }
  const PlainMode mode;
  missing_ = 0;
  at::Tensor packed = pack_gradients();
  reduction(layer_)->submit(std::move(packed));
  return reduction(layer_);
}

void Bucket::report_use(std::vector<double>& flags) const {
  std::ranges::transform(slots_, std::back_inserter(flags), &Slot::used);
}

void Bucket::end_step(std::span<const double>& flags, double loss_scale) {
  for (auto& [layer, reduction] : reductions_) {
    const at::Tensor wide = loss_scale == 1 ? reduction.finish() : reduction.finish().mul_(1 / loss_scale);
    const at::Tensor sum = wide.to(slots_.front().shard.scalar_type());
    for (size_t i = 0; const Slot& slot : slots_) {
      const std::map<int, int>& layers = slot.parameter->layers;
      const bool is_tied = layers.size() > 1;
      if (flags[i++] > 0 && (layers.empty() || layers.contains(layer))) {
        (is_tied ? slot.piece->tied_gradients[layer] : slot.piece->tensor.mutable_grad()) =
            (is_tied ? wide : sum)
                .narrow(0, place_in_shard(slot), slot.shard.numel())
                .view(slot.shard_shape)
                .variable_data();
      }
    }
  }
  flags = flags.subspan(slots_.size());
}

void Bucket::reset() {
  reductions_.clear();
  on_complete_ = nullptr;
  submitted_ = true;
  for (Slot& slot : slots_) {
    slot.gradient.reset();
    slot.piece->tied_gradients.clear();
  }
  holds_ = 1;
  release();
}

std::vector<std::shared_ptr<Bucket>> buckets_of(const std::vector<NamedParameter>& parameters) {
  std::vector<std::shared_ptr<Bucket>> buckets;
  std::set<std::shared_ptr<Bucket>> seen;
  for (const NamedParameter& named : parameters) {
    for (const Piece& piece : named.parameter->pieces) {
      if (seen.insert(piece.bucket.lock()).second) {
        buckets.push_back(piece.bucket.lock());
      }
    }
  }
  std::ranges::reverse(buckets);
  return buckets;
}

}  // namespace rankwise::parallel
