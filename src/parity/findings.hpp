#pragma once

#include "parity/origin.hpp"

namespace rankwise {

/// One finding for each cause among `origins`, which are wrong tensors of one phase. The first has its location.
std::vector<Finding> describe_origins(const Comparison& comparison, const Round& origins);

Finding describe_gap(const Comparison& comparison, const SampleGap& gap);

/// The name that a person knows a target by. A model's own inputs and outputs go by its class.
std::string display_name(const Target& target);

/// `size` over the norm of the target's reference.
double relative(double size, const Target& target);

}  // namespace rankwise
