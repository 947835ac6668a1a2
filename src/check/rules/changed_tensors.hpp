#pragma once

#include "check/align/tensor_pair.hpp"

// Holds a run against another of the same ranks, tensor by tensor. Nothing needs aligning, and no error is expected.
namespace rankwise::check {

struct FirstChange {
  std::pair<int, std::ptrdiff_t> position;  ///< The iteration, and the place in it. A lesser change came earlier.
  /// Gradients and weights both differ too. Otherwise the tensor may only have been recorded before it was ready.
  bool changes_training = false;
  report::Finding finding;  ///< With no cause or summary.
};

/// The first input, output, gradient or weight of `changed` that differs from that of `usual`. If `again` is given, it
/// is a repeat of `usual`, and a change must be far larger than the difference between these two.
std::optional<FirstChange> first_change(const Run& usual, const Run& changed, const Run* again);

}  // namespace rankwise::check
