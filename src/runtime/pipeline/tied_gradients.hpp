#pragma once

#include "runtime/trainer/parameter.hpp"

namespace rankwise::parallel {

/// Gives each weight that several layers of a pipeline use the sum of those layers' gradients, from the first layer on.
/// Every rank that has it computes that sum, so the copies stay equal.
void sum_tied_gradients(const std::vector<NamedParameter>& parameters, const Context& mesh);

}  // namespace rankwise::parallel
