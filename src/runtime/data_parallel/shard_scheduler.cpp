#include "runtime/trainer/gatherer.hpp"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include "runtime/trainer/unit.hpp"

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

/// A backward pass that no marker has prepared would read freed memory. An output from before `first_node` was only
/// passed through, and gets its gradient after the unit is freed.
void guard_backward(const at::Tensor& output, const std::shared_ptr<Unit>& unit, std::uint64_t first_node) {
  if (output.defined() && output.grad_fn() && output.grad_fn()->sequence_nr() >= first_node) {
    output.register_hook([weak = std::weak_ptr(unit)](const at::Tensor& /*gradient*/) {
      const auto alive = weak.lock();
      TORCH_CHECK(alive && std::ranges::all_of(alive->buckets, &Bucket::is_held),
                  "the backward pass through a sharded or mixed-precision module must be Trainer::accumulate's");
    });
  }
}

}  // namespace

Tensors Gatherer::call(const std::shared_ptr<Unit>& unit, const std::function<Tensors()>& forward) {
  TORCH_CHECK(std::ranges::none_of(unit->buckets, &Bucket::is_vacant),
              "this module lies on another rank of a pipeline; call it only from a layer that lists it");
  const bool is_sharded = std::ranges::any_of(unit->buckets, &Bucket::is_sharded);
  // A Trainer holds its model's other buckets for the whole step.
  const bool is_ready = !is_sharded && (!unit->compute || std::ranges::all_of(unit->buckets, &Bucket::is_held));
  // A model with no parameters of its own is still the outermost call, or each of its layers would pass for that.
  if (is_ready && !unit->buckets.empty()) {
    return forward();
  }
  const bool trains = is_training() && at::GradMode::is_enabled();
  const auto call = std::make_shared<Call>(Call{unit});
  hold(*unit);
  const bool is_outermost = depth_ == 0;
  const std::uint64_t first_node = at::sequence_number::peek();
  Tensors outputs;
  try {
    enter(unit);
    if (trains) {
      std::ranges::for_each(unit->buckets, [&](const auto& bucket) { ++pass_->open_calls[bucket.get()]; });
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
    guard_backward(output, unit, first_node);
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

void Gatherer::within(const std::shared_ptr<Unit>& empty, const std::function<void()>& body) {
  const auto at_end = c10::make_scope_exit([&] {
    last_ended_.reset();
    depth_ = 0;
    order_.clear();
  });
  enter(empty);
  body();
  leave();
}

void Gatherer::enter(const std::shared_ptr<Unit>& unit) {
  ++depth_;
  const size_t place = order_.size();
  order_.push_back(unit);
  const std::vector<std::weak_ptr<Unit>>& last = order_.front().lock()->last_order;
  if (place + 1 < last.size() && last[place].lock() == unit) {
    if (const auto next = last[place + 1].lock()) {
      prefetch(*next);
    }
  }
}

void Gatherer::prefetch(const Unit& unit) {
  std::ranges::for_each(unit.buckets, &Bucket::prefetch);
  std::ranges::copy(unit.buckets, std::back_inserter(prefetched_));
}

// A guess that was wrong must not outlive the pass, since the optimizer may then change the weights.
void Gatherer::drop_prefetched() { std::ranges::for_each(std::exchange(prefetched_, {}), &Bucket::drop_unless_held); }

void Gatherer::leave() {
  if (--depth_ == 0) {
    const std::shared_ptr<Unit> outermost = order_.front().lock();
    outermost->last_order = std::exchange(order_, {});
    drop_prefetched();
  }
}

void Gatherer::add_marker(std::function<void()> action) {
  pass_->markers.push_back(at::empty({}, device_).requires_grad_().alias());
  pass_->markers.back().register_hook([action = std::move(action)](const at::Tensor& /*gradient*/) { action(); });
}

void Gatherer::end_backward_of(Call& call) {
  if (!reaches_weights_) {
    call.held = !call.unit->reshards_after_forward;
    return call.held ? void() : release(*call.unit);
  }
  // One unit's gradients are on their way while the next unit's are computed.
  settle_submitted();
  for (const std::shared_ptr<Bucket>& bucket : call.unit->buckets) {
    bucket->release();
    if (--pass_->open_calls[bucket.get()] == 0) {
      if (Reduction* reduction = bucket->submit()) {
        submitted_.push_back(reduction);
      }
    }
  }
}

void Gatherer::settle_submitted() {
  for (Reduction* reduction : std::exchange(submitted_, {})) {
    is_last_turn_ ? reduction->combine_replicas() : reduction->settle();
  }
}

void Gatherer::forward(Pass& pass, const std::function<void()>& body) {
  pass_ = &pass;
  body();
  pass_ = nullptr;
}

void Gatherer::backward(Pass& pass, bool reaches_weights, bool is_last_turn, const std::function<void()>& body) {
  reaches_weights_ = reaches_weights;
  is_last_turn_ = is_last_turn;
  forward(pass, body);
}

void Gatherer::rest() {
  settle_submitted();
  drop_prefetched();
  last_ended_.reset();
}

void Gatherer::reset() {
  pass_ = nullptr;
  last_ended_.reset();
  submitted_.clear();
  prefetched_.clear();
}

}  // namespace rankwise::parallel
