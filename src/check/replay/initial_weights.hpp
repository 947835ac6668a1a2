#pragma once

#include "check/align/comparison.hpp"

// Judges initial weights that differ from the reference's.
namespace rankwise::check {

/// Whether the initial weights differ only as random draws that depend on the layout do. Copies must agree. A weight
/// that was loaded, or cut from a whole that the reference has too, is never excused.
bool differ_by_draws_alone(const Comparison& comparison);

/// Holds the ranks' draws against the reference's own: warns of shards that repeat each other, and of another spread.
std::vector<report::Finding> warnings_on_drawn_weights(const Comparison& comparison);

}  // namespace rankwise::check
