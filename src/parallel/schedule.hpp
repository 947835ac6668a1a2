#pragma once

#include <functional>
#include <unordered_map>

#include "parallel/context.hpp"

namespace rankwise::parallel {

class Bucket;
struct Unit;

/// Decides when the units of a mesh are gathered, prefetched, freed and reduced.
///
/// Autograd runs the ready node that was made last. So two nodes that are made just before and just after a unit's
/// forward pass, and are roots of the backward pass, run just after and just before all of that unit's. These markers
/// hold whatever the unit does with its tensors, and come in the same order on every rank.
class Schedule {
 public:
  explicit Schedule(c10::Device device) : device_(device) {}

  Tensors call(const std::shared_ptr<Unit>& unit, const std::function<Tensors()>& forward);

  [[nodiscard]] bool is_training() const { return training_; }

  /// One microbatch. `forward` returns the loss, which gets `seed` as its gradient.
  at::Tensor train(const std::function<at::Tensor()>& forward, double seed, bool is_last);

  /// Forgets what an exception has cut short.
  void reset();

 private:
  struct Call {
    std::shared_ptr<Unit> unit;
    bool held = true;
  };

  void prefetch_successor(const std::shared_ptr<Unit>& unit);
  void leave();
  void drop_prefetched();
  void prefetch(const Unit& unit);
  void add_marker(std::function<void()> action);
  void end_backward_of(Call& call);
  void settle_submitted();

  c10::Device device_;
  int depth_ = 0;
  std::vector<std::weak_ptr<Unit>> order_;       ///< Of the calls within the outermost one.
  std::vector<std::weak_ptr<Unit>> last_order_;  ///< The same last time, which predicts the next call.
  std::vector<std::shared_ptr<Bucket>> prefetched_;

  bool training_ = false;
  bool is_last_ = false;
  Tensors markers_;
  std::shared_ptr<Call> last_ended_;
  std::unordered_map<const Bucket*, int> open_calls_;  ///< Those whose backward pass is still to come.
  std::vector<std::shared_ptr<Bucket>> submitted_;
};

}  // namespace rankwise::parallel
