#pragma once

#include "check/judge/origin.hpp"

namespace rankwise::check {

/// One finding for each cause among `origins`, which are wrong tensors of one phase. The first has its location.
std::vector<report::Finding> describe_origins(const Comparison& comparison, const Round& origins);

report::Finding describe_gap(const Comparison& comparison, const SampleGap& gap);

/// `factor` is WrongPenalty's.
report::Finding describe_penalty(const Comparison& comparison, const Judged& judged, double factor);

report::Finding describe_missed_update(const Comparison& comparison, const Judged& judged,
                                       const std::vector<int>& ranks);

/// The name that a person knows a target by. A model's own inputs and outputs go by its class.
std::string display_name(const Target& target);

/// "the output of blocks.0.attention".
std::string activation_name(const Target& target);

}  // namespace rankwise::check
