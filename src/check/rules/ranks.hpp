#pragma once

#include "check/align/tensor_pair.hpp"

// What the rules share: how ranks relate to each other, and how a finding is placed.
namespace rankwise::check {

/// Whether some rank's model takes what another's has returned. Equal names then need not mean the same layer.
bool is_pipeline(const Run& run);

/// The norm of the error over that of the expected tensor. Infinite if the two differ in a NaN.
double relative_size(const tensor::Distance& error);
/// The same for two tensors of one shape. Zero if their sketches cannot tell, which `run` then notes.
double relative_distance(const Run& run, const TensorEvent& first, const TensorEvent& second);

/// Those elements of a gradient that Role::kOwnGradient samples, each with its number in the sample.
std::vector<std::pair<std::int64_t, double>> sampled_elements(const RecordedTensor& gradient);

/// The ranks that differ from most others, given a value for each. If no value is the most usual, the first rank's is.
std::vector<int> minority_of(const std::map<int, std::string>& value_by_rank);

/// A finding at `event` of `log`. A model's own input or output goes by the model's class.
report::Finding finding_in(const RankLog& log, const TensorEvent& event, Phase phase, Cause cause, std::string summary,
                           std::vector<int> ranks);

}  // namespace rankwise::check
