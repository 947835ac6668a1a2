#pragma once

#include "runtime/backend/plan.hpp"

namespace rankwise::comm {

/// Runs one collective to its end: stages the tensors, calls the engine, and writes the outputs back.
void perform(const Plan& plan, Engine& engine, Timeout timeout);

}  // namespace rankwise::comm
