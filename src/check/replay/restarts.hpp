#pragma once

#include <nlohmann/json_fwd.hpp>

#include "check/align/comparison.hpp"

namespace rankwise::check {

/// Writes the ranks' weights after each step to `folder`, in the reference's layout, and returns the plan by which the
/// reference takes them. Those that the ranks' trace in `trace` has whole are linked.
nlohmann::json plan_restarts(const Comparison& comparison, const std::filesystem::path& folder,
                             const std::filesystem::path& trace);

}  // namespace rankwise::check
