#pragma once

#include "runtime/data_parallel/unit.hpp"

namespace rankwise::runtime {

/// What a forward pass in training leaves for its backward pass.
struct TrainingPass {
  Tensors markers;
  std::unordered_map<const Bucket*, int> open_calls;  ///< For each bucket, the calls whose backward has not run.
};

/// Decides when the units of a mesh are gathered, prefetched, freed and reduced.
///
/// Autograd runs the ready node that was made last. So two nodes that are made just before and just after a unit's
/// forward pass, and are roots of the backward pass, run just after and just before all of that unit's. These markers
/// work whatever the unit does with its tensors, and run in the same order on every rank.
class ShardScheduler {
 public:
  static ShardScheduler& of(MeshContext& mesh);
  explicit ShardScheduler(MeshContext& mesh) : mesh_(mesh) {}

  Tensors call(const std::shared_ptr<Unit>& unit, const std::function<Tensors()>& forward);

  /// Runs `body` as the outermost call, so that the units in it are prefetched and freed as inner ones.
  void within(const std::shared_ptr<Unit>& empty, const std::function<void()>& body);

  void forward(TrainingPass& pass, const std::function<void()>& body);

  /// `body` must run the pass's markers. Unless it `reaches_weights`, a second part follows that does.
  void backward(TrainingPass& pass, bool reaches_weights, bool is_last_microbatch, const std::function<void()>& body);

  /// Called after the last of a run of backward passes.
  void end_backward_passes();

  /// Drops the state of a pass that an exception has interrupted.
  void reset();

 private:
  struct UnitCall {
    std::shared_ptr<Unit> unit;
    bool is_gathered = true;
  };

  void enter(const std::shared_ptr<Unit>& unit);
  void leave();
  void drop_prefetched();
  void prefetch(const Unit& unit);
  void add_marker(std::function<void()> action);
  void end_backward_of(UnitCall& call);
  void advance_reductions();

  MeshContext& mesh_;
  int depth_ = 0;
  std::vector<std::weak_ptr<Unit>> order_;  ///< The outermost call, and the calls within it so far.
  Buckets prefetched_;

  bool reaches_weights_ = true;
  bool is_last_microbatch_ = false;
  std::shared_ptr<UnitCall> last_ended_;
  std::vector<GradientSum*> reducing_;
};

}  // namespace rankwise::runtime
