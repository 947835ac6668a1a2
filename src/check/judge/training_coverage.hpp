#pragma once

#include <vector>

#include "check/trace/reader.hpp"
#include "report/report.hpp"

namespace rankwise::check {

/// How far a run has put its optimizers, gradients and weights to use. A fault in one that is unused cannot show.
struct Exercise {
  /// Optimizers that never stepped, gradients that were only zero or None, and trained weights that did not move.
  std::vector<report::Unchecked> missing;
  /// The number of steps by which all the others had been used.
  int steps = 0;
};

/// Looks at the rounds before `rounds`. It reads no tensor, so the run may be a scouting one.
Exercise exercise_of(const Run& run, int rounds);

}  // namespace rankwise::check
