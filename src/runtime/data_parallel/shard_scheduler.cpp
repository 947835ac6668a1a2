#include "runtime/data_parallel/shard_scheduler.hpp"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>

namespace rankwise::runtime {
namespace {

void release(std::span<const std::shared_ptr<Bucket>> buckets) {
  std::ranges::for_each(buckets, &ParameterBucket::release, &Bucket::parameters);
}

bool is_gathered(const Unit& unit) {
  return std::ranges::all_of(unit.buckets, &ParameterBucket::is_gathered, &Bucket::parameters);
}

/// Gathers all of the unit's buckets, or none.
void gather(const Unit& unit) {
  std::ranges::for_each(unit.buckets, &ParameterBucket::prefetch, &Bucket::parameters);
  size_t gathered = 0;
  try {
    for (; gathered < unit.buckets.size(); ++gathered) {
      unit.buckets[gathered]->parameters.gather();
    }
  } catch (...) {
    release(std::span(unit.buckets).first(gathered));
    throw;
  }
}

/// A backward pass that no marker has prepared would read freed memory. An output from before `first_node` is exempt:
/// it was only passed through, and gets its gradient after the unit is freed.
void guard_backward(const at::Tensor& output, const std::shared_ptr<Unit>& unit, std::uint64_t first_node) {
  if (output.defined() && output.grad_fn() && output.grad_fn()->sequence_nr() >= first_node) {
    output.register_hook([weak = std::weak_ptr(unit)](const at::Tensor& /*gradient*/) {
      const auto alive = weak.lock();
      TORCH_CHECK(alive && is_gathered(*alive),
                  "the backward pass through a sharded or mixed-precision module must be Trainer::accumulate's");
    });
  }
}

}  // namespace

ShardScheduler& ShardScheduler::of(MeshContext& mesh) {
  if (!mesh.shard_scheduler) {
    mesh.shard_scheduler = std::make_shared<ShardScheduler>(mesh);
  }
  return *mesh.shard_scheduler;
}

Tensors ShardScheduler::call(const std::shared_ptr<Unit>& unit, const std::function<Tensors()>& forward) {
  TORCH_CHECK(std::ranges::none_of(unit->buckets, &FlatShard::is_freed, &Bucket::flat),
              "this module lies on another rank of a pipeline; call it only from a layer that lists it");
  // A Trainer keeps its model's unsharded buckets gathered for the whole step.
  const bool is_ready = !any_sharded(unit->buckets) && (!unit->compute || is_gathered(*unit));
  // A model with no parameters of its own must still count as the outermost call, or each of its layers would.
  if (is_ready && !unit->buckets.empty()) {
    return forward();
  }
  const bool trains = mesh_.is_training() && at::GradMode::is_enabled();
  const auto call = std::make_shared<UnitCall>(UnitCall{unit});
  gather(*unit);
  const bool is_outermost = depth_ == 0;
  const std::uint64_t first_node = at::sequence_number::peek();
  Tensors outputs;
  try {
    enter(unit);
    if (trains) {
      std::ranges::for_each(unit->buckets,
                            [&](const auto& bucket) { ++mesh_.training_pass->open_calls[bucket.get()]; });
      add_marker([this, call] { end_backward_of(*call); });
    }
    outputs = forward();
  } catch (...) {
    release(unit->buckets);
    leave();
    throw;
  }
  for (at::Tensor& output : outputs) {
    const auto owns_output = [&](const auto& bucket) { return bucket->parameters.owns_storage_of(output); };
    if (output.defined() && std::ranges::any_of(unit->buckets, owns_output)) {
      output = output.clone();
    }
    guard_backward(output, unit, first_node);
  }
  if (!trains || (unit->reshards_after_forward && !is_outermost)) {
    call->is_gathered = false;
    release(unit->buckets);
  }
  leave();
  if (trains) {
    add_marker([this, call, next = std::exchange(last_ended_, call)] {
      if (!std::exchange(call->is_gathered, true)) {
        gather(*call->unit);
      }
      if (next) {
        prefetch(*next->unit);
      }
    });
  }
  return outputs;
}

void ShardScheduler::within(const std::shared_ptr<Unit>& empty, const std::function<void()>& body) {
  const auto at_end = c10::make_scope_exit([&] {
    last_ended_.reset();
    depth_ = 0;
    order_.clear();
  });
  enter(empty);
  body();
  leave();
}

void ShardScheduler::enter(const std::shared_ptr<Unit>& unit) {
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

void ShardScheduler::prefetch(const Unit& unit) {
  std::ranges::for_each(unit.buckets, &ParameterBucket::prefetch, &Bucket::parameters);
  std::ranges::copy(unit.buckets, std::back_inserter(prefetched_));
}

// An unused prefetch must not outlive the pass, since the optimizer may then change the weights.
void ShardScheduler::drop_prefetched() {
  std::ranges::for_each(std::exchange(prefetched_, {}), &ParameterBucket::free_if_unused, &Bucket::parameters);
}

void ShardScheduler::leave() {
  if (--depth_ == 0) {
    const std::shared_ptr<Unit> outermost = order_.front().lock();
    outermost->last_order = std::exchange(order_, {});
    drop_prefetched();
  }
}

void ShardScheduler::add_marker(std::function<void()> action) {
  mesh_.training_pass->markers.push_back(at::empty({}, mesh_.options.device).requires_grad_().alias());
  mesh_.training_pass->markers.back().register_hook(
      [action = std::move(action)](const at::Tensor& /*gradient*/) { action(); });
}

void ShardScheduler::end_backward_of(UnitCall& call) {
  if (!reaches_weights_) {
    call.is_gathered = !call.unit->reshards_after_forward;
    return call.is_gathered ? void() : release(call.unit->buckets);
  }
  // One unit's gradients are reduced while the next unit's are computed.
  advance_reductions();
  for (const std::shared_ptr<Bucket>& bucket : call.unit->buckets) {
    bucket->parameters.release();
    if (--mesh_.training_pass->open_calls[bucket.get()] == 0) {
      if (GradientSum* sum = bucket->gradients.reduce()) {
        reducing_.push_back(sum);
      }
    }
  }
}

void ShardScheduler::advance_reductions() {
  for (GradientSum* sum : std::exchange(reducing_, {})) {
    is_last_microbatch_ ? sum->start_all_reduce() : sum->wait_reduce_scatter();
  }
}

void ShardScheduler::forward(TrainingPass& pass, const std::function<void()>& body) {
  mesh_.training_pass = &pass;
  body();
  mesh_.training_pass = nullptr;
}

void ShardScheduler::backward(TrainingPass& pass, bool reaches_weights, bool is_last_microbatch,
                              const std::function<void()>& body) {
  reaches_weights_ = reaches_weights;
  is_last_microbatch_ = is_last_microbatch;
  forward(pass, body);
}

void ShardScheduler::end_backward_passes() {
  advance_reductions();
  drop_prefetched();
  last_ended_.reset();
}

void ShardScheduler::reset() {
  mesh_.training_pass = nullptr;
  last_ended_.reset();
  reducing_.clear();
  prefetched_.clear();
}

}  // namespace rankwise::runtime
