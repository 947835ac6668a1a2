#pragma once

#include <nlohmann/json_fwd.hpp>

#include "check/align/comparison.hpp"

// The weights that the reference takes from the ranks.
namespace rankwise::check {

/// Writes the ranks' initial weights, assembled as the reference holds them, into `folder`, and lists the files.
nlohmann::json assemble_weights(const Comparison& comparison, const std::filesystem::path& folder);

/// Writes the ranks' weights after each step to `folder`, in the reference's layout, and returns the plan by which the
/// reference takes them. Those that the ranks' trace in `trace` has whole are linked.
nlohmann::json plan_restarts(const Comparison& comparison, const std::filesystem::path& folder,
                             const std::filesystem::path& trace);

}  // namespace rankwise::check
