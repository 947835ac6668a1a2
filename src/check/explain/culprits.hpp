#pragma once

#include "check/align/comparison.hpp"

// Narrows a finding to the ranks, and to the parameter, at which its fault began.
namespace rankwise::check {

/// If every rank is wrong in a reduced tensor, the reduction may have spread one rank's fault. Leaves in `finding` only
/// the `culprits`, or no rank if none is known and the cause is no pattern that all ranks make.
/// `also_wrong` are the ranks that are wrong in the other tensors of the finding.
void separate_victims(const Comparison& comparison, const TensorPair& pair, const std::set<int>& also_wrong,
                      const std::vector<int>& culprits, report::Finding& finding);

/// The model's parameter with the largest error inside `pair`, which is an optimizer's flat buffer. Null if unknown.
const TensorEvent* parameter_in_buffer(const Comparison& comparison, const TensorPair& pair);

}  // namespace rankwise::check
