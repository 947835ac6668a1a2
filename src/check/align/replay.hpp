#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "check/judge/comparison.hpp"

namespace rankwise::check {

// What a second reference run takes over from the actual run, in the form that the hooks read.

struct Join {
  nlohmann::json replay;  ///< Null when there is nothing to join, or it cannot be done.
  std::string obstacle;   ///< Why it cannot, and what to change.
};

/// Plans to give the reference the ranks' batches joined, if each rank reads batches of its own from a DataLoader.
/// It never joins where that would hide a fault in how the samples are dealt out.
Join plan_join(const Comparison& comparison);

/// Writes the ranks' initial weights, assembled as the reference holds them, into `folder`, and lists the files.
nlohmann::json assemble_weights(const Comparison& comparison, const std::filesystem::path& folder);

}  // namespace rankwise::check
