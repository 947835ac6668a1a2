#pragma once

#include "runtime/wrapper/parameter.hpp"

// Checks on all gradients of a step.
namespace rankwise::runtime {

/// The 2-norm of all gradients, with the same bits on every rank and at every layout.
double gradient_norm(const std::vector<NamedParameter>& parameters, const MeshContext& mesh);

/// Throws on every rank if a parameter that all ranks along "tp" have whole got different gradients on them.
void require_equal_copies(const std::vector<NamedParameter>& parameters, const MeshContext& mesh);

}  // namespace rankwise::runtime
