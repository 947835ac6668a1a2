#pragma once

#include "operators/judge/interpreter.hpp"
#include "operators/settings.hpp"

namespace rankwise::operators {

/// Judges ATen's calls from now on, on all devices and in forked children too. Call it once, before starting threads.
void judge_calls(Settings settings, Interpreter interpreter);

/// Calls between these two are neither judged nor traced. Pauses may be nested.
void pause_judging();
void resume_judging();

/// Logs the counts that have not been logged yet.
void flush_tallies();

}  // namespace rankwise::operators
