#pragma once

#include <functional>
#include <string>
#include <vector>

#include "report/report.hpp"

namespace rankwise::process {

/// Runs one process that dies with the caller, with the descriptor `output` as its standard output, and returns its
/// wait status. From then on interrupts are caught: one that arrives kills it and is thrown as Interrupted.
/// The child calls `prepare` before it becomes the command.
int run_child(std::vector<std::string> command, int output, const std::function<void()>& prepare = [] {});

/// How a rank ended, from a wait status other than 0. Among other ranks it may be only a victim, and no culprit.
report::Finding ending_of(int rank, int status, bool is_culprit);

/// What a short-lived process prints. Throws Error unless it exits with 0.
std::string output_of(std::vector<std::string> command);

}  // namespace rankwise::process
