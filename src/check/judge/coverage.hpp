#pragma once

#include "check/judge/judged_pair.hpp"

// What a passing verdict covers: the smallest error that it would have found, and what was not checked.
namespace rankwise::check {

/// Which optimizers, gradients and weights a run has exercised. A fault in any other cannot show.
struct TrainingCoverage {
  /// Optimizers that never stepped, gradients that were only zero or None, and trained weights that did not move.
  std::vector<report::Unchecked> missing;
  /// The number of steps by which all the others had been used.
  int steps = 0;
};

/// Considers the first `iterations`. It reads no tensor, so `run` may be a scouting run.
TrainingCoverage training_coverage(const Run& run, int iterations);

/// Whether some steps have no backward pass or optimizer, as under torch.func, so that no gradient is recorded.
bool has_steps_of_calls(const Run& run);

struct Sensitivity {
  std::optional<double> typical;  ///< The median relative limit of the gradients, or else of the models' outputs.
  std::optional<double> largest;  ///< The largest relative limit of any gradient or output but the `outliers`.
  std::vector<report::Unchecked> outliers;
};

Sensitivity sensitivity_of(const std::vector<JudgedPair>& judged);

/// What was not recorded, and what the compared steps never exercised.
std::vector<report::Unchecked> unchecked_features(const Comparison& comparison);

}  // namespace rankwise::check
