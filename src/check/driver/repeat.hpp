#pragma once

#include <functional>
#include <string>
#include <vector>

#include "check/driver/runner.hpp"
#include "check/judge/verdict.hpp"

namespace rankwise::check {

/// Records the actual program again under a name, waiting for every collective at once. That changes nothing unless
/// the program has a race.
using Repeat = std::function<Recording(const std::string& name)>;

/// Makes the cause of a mismatch `race` or `nondeterminism` if it does not repeat. `is_own_reference` says that the
/// reference is the same program on the same ranks.
void ask_again(Judgement& judgement, const std::vector<Run>& actual, bool is_own_reference, const Repeat& repeat);

/// Rewrites a mismatch that is gone when nothing is compiled.
void blame_compiler(report::Report& report);

/// Rewrites a mismatch between two runs of the reference's program.
void blame_unrepeatable_reference(report::Report& report);

}  // namespace rankwise::check
