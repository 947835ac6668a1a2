#pragma once

#include <nlohmann/json_fwd.hpp>

#include "check/align/comparison.hpp"

// Initial weights that the reference takes from the ranks.
namespace rankwise::check {

/// Whether the initial weights differ only as random draws that depend on the layout do. Copies must agree. A weight
/// that was loaded, or cut from a whole that the reference has too, is never excused.
bool differ_by_draws_alone(const Comparison& comparison);

/// Holds the ranks' draws against the reference's own: warns of shards that repeat each other, and of another spread.
std::vector<report::Finding> warnings_on_drawn_weights(const Comparison& comparison);

/// Writes the ranks' initial weights, assembled as the reference holds them, into `folder`, and lists the files.
nlohmann::json assemble_weights(const Comparison& comparison, const std::filesystem::path& folder);

}  // namespace rankwise::check
