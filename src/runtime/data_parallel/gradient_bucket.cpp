#include "runtime/data_parallel/gradient_bucket.hpp"

namespace rankwise::runtime {

void GradientBucket::begin_step(const std::vector<int>& layers) {
  for (size_t i = 0; const FlatShard::Member& member : flat_.members()) {
    member.block->tensor.mutable_grad().reset();
    slots_[i++].used = false;
    for (const int layer : member.block->tensor.requires_grad() ? layers : std::vector<int>()) {
      sums_.try_emplace(layer, flat_.mesh(), flat_.shard_sizes());
    }
  }
}

GradientSum* GradientBucket::sum_of(int layer) {
  const auto found = sums_.find(layer);
  return found == sums_.end() ? nullptr : &found->second;
}

void GradientBucket::begin_backward(int layer, std::function<void()> on_ready) {
  layer_ = layer;
  on_ready_ = std::move(on_ready);
  missing_ =
      std::ranges::count_if(flat_.members(), [](const auto& each) { return each.block->tensor.requires_grad(); });
  is_reduced_ = sums_.empty();
}

void GradientBucket::mark_ready(size_t index) {
  const FlatShard::Member& member = flat_.members()[index];
  at::Tensor gradient = std::exchange(member.block->tensor.mutable_grad(), {});
  const std::map<int, int>& layers = member.parameter->layers;
  TORCH_CHECK(layers.empty() || (!is_reduced_ && layers.contains(layer_)), member.name,
              " got a gradient outside the layers that have it; list every module that a layer calls, and run no "
              "backward pass of your own");
  TORCH_CHECK(!sums_.empty(), member.name,
              " got a gradient outside Trainer::accumulate, where nothing would reduce it");
  TORCH_CHECK(!is_reduced_, member.name, " got a gradient after its reduction had begun; return the loss to ",
              "Trainer::accumulate, and run no backward pass of your own");
  TORCH_CHECK(parameters_.is_whole(), member.name, " was used outside the calls of the wrapper that shards it");
  gradient = gradient.is_sparse() ? gradient.to_dense() : gradient;
  Slot& slot = slots_[index];
  missing_ -= slot.gradient.defined() ? 0 : 1;
  slot.gradient = slot.gradient.defined() ? slot.gradient + gradient : std::move(gradient);
  slot.used = true;
  if (is_ready()) {
    on_ready_();
  }
}

at::Tensor GradientBucket::pack_gradients() {
  if (slots_.size() == 1 && slots_.front().gradient.defined()) {
    return std::exchange(slots_.front().gradient, {}).to(reduce_dtype_).contiguous().view(-1).variable_data();
  }
  at::Tensor packed = at::zeros({flat_.size()}, flat_.members().front().shard.options().dtype(reduce_dtype_));
  for (size_t i = 0; const FlatShard::Member& member : flat_.members()) {
    if (const at::Tensor gradient = std::exchange(slots_[i++].gradient, {}); gradient.defined()) {
      packed.narrow(0, member.offset, gradient.numel()).view(gradient.sizes()).copy_(gradient);
    }
  }
  return packed;
}

GradientSum* GradientBucket::reduce() {
  if (std::exchange(is_reduced_, true)) {
    return nullptr;
  }
  const NoGradScope no_grad;
  missing_ = 0;
  at::Tensor packed = pack_gradients();
  sum_of(layer_)->start_reduce_scatter(std::move(packed));
  return sum_of(layer_);
}

void GradientBucket::append_used_flags(std::vector<double>& flags) const {
  std::ranges::transform(slots_, std::back_inserter(flags), &Slot::used);
}

void GradientBucket::wait(std::span<const double>& used, double loss_scale, TiedGradients& tied) {
  for (auto& [layer, sum] : sums_) {
    const at::Tensor wide = loss_scale == 1 ? sum.wait() : sum.wait().mul_(1 / loss_scale);
    const at::Tensor rounded = wide.to(flat_.members().front().shard.scalar_type());
    for (size_t i = 0; const FlatShard::Member& member : flat_.members()) {
      const std::map<int, int>& layers = member.parameter->layers;
      const bool is_tied = layers.size() > 1;
      if (used[i++] > 0 && (layers.empty() || layers.contains(layer))) {
        (is_tied ? tied[member.block][layer] : member.block->tensor.mutable_grad()) =
            flat_.view_of(member, is_tied ? wide : rounded).variable_data();
      }
    }
  }
  used = used.subspan(slots_.size());
}

void GradientBucket::reset() {
  sums_.clear();
  on_ready_ = nullptr;
  is_reduced_ = true;
  std::ranges::for_each(slots_, [](Slot& slot) { slot.gradient.reset(); });
}

}  // namespace rankwise::runtime
