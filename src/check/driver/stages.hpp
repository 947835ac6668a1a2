#pragma once

#include "check/driver/runs.hpp"

namespace rankwise::check {

/// Judges comparable runs, making those further runs that can change the verdict or name its cause. Throws Decided.
Judgement decide(CheckRuns& runs);

}  // namespace rankwise::check
