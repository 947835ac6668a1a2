#pragma once

#include "check/align/comparison.hpp"

// The faults of an optimizer's step that a limit on the updated weight cannot judge.
namespace rankwise::check {

// The next three assume that the step's gradients have been found right.

/// The norm of an update's error, without the elements whose gradients were too near zero to have a certain sign. Adam
/// moves such an element a full step either way, and a few noise runs can miss the only one in a small tensor.
/// Nothing unless the weight and its gradients are stored whole.
std::optional<double> error_without_sign_flips(const Comparison& comparison, const TensorPair& update);

/// Whether the error is small enough for that, by its norm alone.
bool may_be_sign_flips(const Comparison& comparison, const TensorPair& update);

/// The ranks whose shard kept its bits in a step that should have changed it, which can be far below any limit, as in a
/// warm-up in bfloat16. A shard should have changed if the reference's changed by more than rounding can prevent, or if
/// another rank's copy changed and the ranks' gradients have had equal bits.
std::vector<int> ranks_that_missed_update(const Comparison& comparison, const TensorPair& update);

/// A step that some ranks left out, going on to their next batch while the others updated their weights.
struct SkippedStep {
  int step = 0;
  std::vector<int> ranks;
  int leader = 0;                       ///< A rank that took the step.
  const TensorEvent* weight = nullptr;  ///< The first weight that `ranks` train, if any.
};

std::optional<SkippedStep> find_skipped_step(const Run& run);

}  // namespace rankwise::check
