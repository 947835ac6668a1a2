#pragma once

#include "failure/blame/rank_status.hpp"

// Explains a job in which ranks waited for each other, and none failed by itself.
namespace rankwise::failure {

/// Names a rank that left early or hangs, or a deadlock. Returns nothing if no rank waited in vain.
std::optional<report::Finding> explain_stall(const JobStatus& job);

/// Whether any of the frames is of a communication library, such as Gloo, NCCL or MPI.
bool is_communicating(const std::vector<std::string>& native_stack);

}  // namespace rankwise::failure
