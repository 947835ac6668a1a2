#include "parallel/schedule.hpp"

#include <torch/csrc/autograd/autograd.h>

#include "parallel/unit.hpp"

namespace rankwise::parallel {
namespace {

void release(const Unit& unit) { std::ranges::for_each(unit.buckets, &Bucket::release); }

/// Holds all of the buckets or none.
void hold(const Unit& unit) {
  std::ranges::for_each(unit.buckets, &Bucket::prefetch);
  size_t held = 0;
  try {
    for (; held < unit.buckets.size(); ++held) {
      unit.buckets[held]->hold();
    }
  } catch (...) {
    std::for_each_n(unit.buckets.begin(), held, std::mem_fn(&Bucket::release));
    throw;
  }
}

/// A backward pass that no marker has prepared would read freed memory.
void guard_backward(const at::Tensor& output, const std::shared_ptr<Unit>& unit) {
  if (output.defined() && output.grad_fn()) {
    output.register_hook([weak = std::weak_ptr(unit)](const at::Tensor& /*gradient*/) {
      const auto alive = weak.lock();
      TORCH_CHECK(alive && std::ranges::all_of(alive->buckets, &Bucket::is_held),
                  "the backward pass through a sharded or mixed-precision module must be Trainer::accumulate's");
    });
  }
}

}  // namespace

Tensors Schedule::call(const std::shared_ptr<Unit>& unit, const std::function<Tensors()>& forward) {
  const bool is_sharded = std::ranges::any_of(unit->buckets, &Bucket::is_sharded);
  // A Trainer holds its model's other buckets for the whole step.
  const bool is_ready = !is_sharded && (!unit->compute || std::ranges::all_of(unit->buckets, &Bucket::is_held));
  // A model with no parameters of its own is still the outermost call, or each of its layers would pass for that.
  if (is_ready && !unit->buckets.empty()) {
    return forward();
  }
  const bool trains = training_ && at::GradMode::is_enabled();
  const auto call = std::make_shared<Call>(Call{unit});
  hold(*unit);
  const bool is_outermost = depth_++ == 0;
  Tensors outputs;
  try {
    prefetch_successor(unit);
    if (trains) {
      std::ranges::for_each(unit->buckets, [&](const auto& bucket) { ++open_calls_[bucket.get()]; });
      add_marker([this, call] { end_backward_of(*call); });
    }
    outputs = forward();
  } catch (...) {
    release(*unit);
    leave();
    throw;
  }
  for (at::Tensor& output : outputs) {
    if (output.defined() && std::ranges::any_of(unit->buckets, [&](const auto& each) { return each->backs(output); })) {
      output = output.clone();
    }
    guard_backward(output, unit);
  }
  if (!trains || (unit->reshards_after_forward && !is_outermost)) {
    call->held = false;
    release(*unit);
  }
  leave();
  if (trains) {
    add_marker([this, call, next = std::exchange(last_ended_, call)] {
      if (!std::exchange(call->held, true)) {
        hold(*call->unit);
      }
      if (next) {
        prefetch(*next->unit);
      }
    });
  }
  return outputs;
}

void Schedule::prefetch_successor(const std::shared_ptr<Unit>& unit) {
  const size_t place = order_.size();
  order_.push_back(unit);
  if (place + 1 < last_order_.size() && last_order_[place].lock() == unit) {
    if (const auto next = last_order_[place + 1].lock()) {
      prefetch(*next);
    }
  }
}

void Schedule::prefetch(const Unit& unit) {
  std::ranges::for_each(unit.buckets, &Bucket::prefetch);
  std::ranges::copy(unit.buckets, std::back_inserter(prefetched_));
}

// A guess that was wrong must not outlive the pass, since the optimizer may then change the weights.
void Schedule::drop_prefetched() { std::ranges::for_each(std::exchange(prefetched_, {}), &Bucket::drop_unless_held); }

void Schedule::leave() {
  if (--depth_ == 0) {
    last_order_ = std::exchange(order_, {});
    drop_prefetched();
  }
}

void Schedule::add_marker(std::function<void()> action) {
  markers_.push_back(at::empty({}, device_).requires_grad_().alias());
  markers_.back().register_hook([action = std::move(action)](const at::Tensor& /*gradient*/) { action(); });
}

void Schedule::end_backward_of(Call& call) {
  // One unit's gradients are on their way while the next unit's are computed.
  settle_submitted();
  for (const std::shared_ptr<Bucket>& bucket : call.unit->buckets) {
    bucket->release();
    if (--open_calls_[bucket.get()] == 0 && bucket->reduction() != nullptr) {
      bucket->submit();
      submitted_.push_back(bucket);
    }
  }
}

void Schedule::settle_submitted() {
  for (const std::shared_ptr<Bucket>& bucket : std::exchange(submitted_, {})) {
    is_last_ ? bucket->reduction()->combine_replicas() : bucket->reduction()->settle();
  }
}

at::Tensor Schedule::train(const std::function<at::Tensor()>& forward, double seed, bool is_last) {
  training_ = true;
  is_last_ = is_last;
  const at::Tensor loss = forward();
  // An accelerator's thread starts on the roots while they are still being queued, so the latest go first.
  Tensors roots(markers_.rbegin(), markers_.rend());
  Tensors seeds = roots;
  std::ranges::for_each(seeds, [](at::Tensor& each) { each = each.detach(); });
  if (loss.requires_grad()) {
    roots.insert(roots.begin(), loss);
    seeds.insert(seeds.begin(), at::full_like(loss, seed));
  }
  if (!roots.empty()) {
    torch::autograd::backward(roots, seeds);
  }
  settle_submitted();
  drop_prefetched();
  reset();
  return loss.detach();
}

void Schedule::reset() {
  training_ = false;
  markers_.clear();
  last_ended_.reset();
  open_calls_.clear();
  submitted_.clear();
  prefetched_.clear();
}

}  // namespace rankwise::parallel
