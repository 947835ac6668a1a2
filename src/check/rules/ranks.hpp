#pragma once

#include "check/align/tensor_pair.hpp"

// What the rules share: how ranks relate to each other, and how a finding is placed.
namespace rankwise::check {

/// Whether some rank's model takes what another's has returned. Equal names then need not mean the same layer.
bool is_pipeline(const Run& run);

/// The distance of two tensors of one shape, over the norm of the second. Infinite if they differ in a NaN.
double relative_distance(const Run& run, const TensorEvent& first, const TensorEvent& second);

/// The ranks that differ from most others, given a value for each. If no value is the most usual, the first rank's is.
std::vector<int> minority_of(const std::map<int, std::string>& value_by_rank);

/// A finding at `event` of `log`. A model's own input or output goes by the model's class.
report::Finding finding_in(const RankLog& log, const TensorEvent& event, Phase phase, Cause cause, std::string summary,
                           std::vector<int> ranks);

}  // namespace rankwise::check
