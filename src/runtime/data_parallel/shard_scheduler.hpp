#pragma once

#include <functional>
#include <unordered_map>

#include "runtime/trainer/context.hpp"

namespace rankwise::parallel {

class Bucket;
class Reduction;
struct Unit;

/// Decides when the units of a mesh are gathered, prefetched, freed and reduced.
///
/// Autograd runs the ready node that was made last. So two nodes that are made just before and just after a unit's
/// forward pass, and are roots of the backward pass, run just after and just before all of that unit's. These markers
/// hold whatever the unit does with its tensors, and come in the same order on every rank.
class Gatherer {
 public:
  /// What a forward pass in training leaves for its backward pass.
  struct Pass {
    Tensors markers;
    std::unordered_map<const Bucket*, int> open_calls;  ///< Those whose backward pass is still to come.
  };

  explicit Gatherer(c10::Device device) : device_(device) {}

  Tensors call(const std::shared_ptr<Unit>& unit, const std::function<Tensors()>& forward);

  /// Runs `body` as the outermost call, so that the units in it are prefetched and freed as inner ones.
  void within(const std::shared_ptr<Unit>& empty, const std::function<void()>& body);

  [[nodiscard]] bool is_training() const { return pass_ != nullptr; }

  void forward(Pass& pass, const std::function<void()>& body);

  /// `body` must run the pass's markers. Unless it `reaches_weights`, a second part follows that does.
  void backward(Pass& pass, bool reaches_weights, bool is_last_turn, const std::function<void()>& body);

  /// After the last of a run of backward passes.
  void rest();

  /// Forgets what an exception has cut short.
  void reset();

 private:
  struct Call {
    std::shared_ptr<Unit> unit;
    bool held = true;
  };

  void enter(const std::shared_ptr<Unit>& unit);
  void leave();
  void drop_prefetched();
  void prefetch(const Unit& unit);
  void add_marker(std::function<void()> action);
  void end_backward_of(Call& call);
  void settle_submitted();

  c10::Device device_;
  int depth_ = 0;
  std::vector<std::weak_ptr<Unit>> order_;  ///< The outermost call, and those within it so far.
  std::vector<std::shared_ptr<Bucket>> prefetched_;

  Pass* pass_ = nullptr;
  bool reaches_weights_ = true;
  bool is_last_turn_ = false;
  std::shared_ptr<Call> last_ended_;
  std::vector<Reduction*> submitted_;
};

}  // namespace rankwise::parallel
