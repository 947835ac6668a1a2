#pragma once

#include <optional>

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// Whom the ranks were waiting for, in a job in which none failed by itself: a rank that left early or hangs, or a
/// deadlock. Nothing when no rank was in trouble.
std::optional<report::Finding> explain_stall(const JobStatus& job);

/// Whether any of the frames is of a communication library, such as Gloo, NCCL or MPI.
bool is_communicating(const std::vector<std::string>& native_stack);

}  // namespace rankwise::failure
