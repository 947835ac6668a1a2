#pragma once

#include "operators/judge/trial.hpp"

namespace rankwise::operators {

/// Makes `call` smaller for as long as each of two runs shows the same kind of fault, and updates `evidence`.
void shrink(Call& call, Evidence& evidence, const Device& device, const Outputs& like);

}  // namespace rankwise::operators
