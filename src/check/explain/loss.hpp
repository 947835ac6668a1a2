#pragma once

#include "check/explain/output_gradients.hpp"

// Finds faults between a model's output and backward().
namespace rankwise::check {

/// A finding in the phase `loss`, if the gradients of the last outputs explain `effect`. That is the finding on the
/// first wrong gradient of a weight, `origin`.
std::optional<report::Finding> find_wrong_loss(const Comparison& comparison,
                                               const std::vector<OutputGradient>& gradients, const TensorPair& origin,
                                               const report::Finding& effect);

/// The line that called backward() in `iteration`, on the first of `ranks` or else on any rank.
std::string backward_source(const Run& run, int iteration, const std::vector<int>& ranks);

}  // namespace rankwise::check
