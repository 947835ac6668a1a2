#pragma once

#include "operators/judge/assessor.hpp"

namespace rankwise::operators {

/// Raises `result.rounding` where PyTorch leaves a kernel a choice: among tied indices, in the order of an unsorted
/// result, and in the order of several writes to one element.
void allow_free_choices(const Call& call, WrongOutput& result);

}  // namespace rankwise::operators
