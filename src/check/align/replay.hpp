#pragma once

#include <nlohmann/json.hpp>

#include "check/align/comparison.hpp"

// The batches and weights that a second reference run takes from the actual run, in the form that the recorder reads.
namespace rankwise::check {

inline constexpr const char* kReplayedBatches = "batches";
inline constexpr const char* kReplayedWeights = "weights";

struct JoinPlan {
  nlohmann::json replay;  ///< Null if the batches need not or cannot be joined.
  std::string failure;    ///< Why they cannot be joined, and what to change.
};

/// Plans to give the reference the ranks' batches joined, if each rank reads batches of its own from a DataLoader.
/// Batches are never joined where that would hide a fault in how the samples are distributed.
JoinPlan plan_join(const Comparison& comparison);

/// Writes the ranks' initial weights, assembled as the reference holds them, into `folder`, and lists the files.
nlohmann::json assemble_weights(const Comparison& comparison, const std::filesystem::path& folder);

}  // namespace rankwise::check
