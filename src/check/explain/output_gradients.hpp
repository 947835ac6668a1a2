#pragma once

#include "check/align/comparison.hpp"

// The gradients of modules' outputs in one iteration. No reduction of weights' gradients has touched them, so they show
// on which ranks, and between which modules, a fault of the backward pass begins. They never raise an alarm.
namespace rankwise::check {

/// The gradient of one distinct output of the reference.
struct OutputGradient {
  /// What one rank has of it. A right one is a multiple of the reference's, since a rank's loss may be its own mean.
  struct Part {
    int rank = 0;
    const Shard* shard = nullptr;
    tensor::Distance error;
    double factor = 0;  ///< Zero if both gradients are zero.
    bool is_multiple = false;
  };

  const TensorPair* pair = nullptr;       ///< Of the innermost module that returns the output.
  const TensorPair* outermost = nullptr;  ///< Of the outermost.
  std::vector<Part> parts;
  bool is_partial = false;         ///< Only the sum of the ranks' copies is a multiple of the reference's.
  std::vector<size_t> downstream;  ///< The nearest later outputs that are computed from this one.

  [[nodiscard]] std::vector<int> wrong_ranks() const;
  /// The median of the parts' factors.
  [[nodiscard]] double usual_factor() const;
};

/// In the order of the forward pass. Leaves out scalars, losses, and outputs whose alignment is not certain.
std::vector<OutputGradient> output_gradients_of(const Comparison& comparison, int iteration);

}  // namespace rankwise::check
