#pragma once

#include "check/driver/runs.hpp"

namespace rankwise::check {

/// Records both sides, as often as it takes to exercise the program and to remove the differences that are no fault.
/// Throws Decided.
void record_comparable_runs(CheckRuns& runs);

}  // namespace rankwise::check
