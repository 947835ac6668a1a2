#pragma once

#include "runtime/trainer/parameter.hpp"

namespace rankwise::parallel {

/// The 2-norm of all gradients, with the same bits on every rank and at every layout.
double gradient_norm(const std::vector<NamedParameter>& parameters, const Context& mesh);

/// Throws on every rank if a parameter that all ranks along "tp" have whole got different gradients on them.
void require_equal_copies(const std::vector<NamedParameter>& parameters, const Context& mesh);

}  // namespace rankwise::parallel
