#pragma once

#include <filesystem>

#include "failure/blame/rank_status.hpp"

// Reads the exceptions, exits and stacks that Python ranks log in an evidence folder into the status of their job.
namespace rankwise::failure {

/// Adds the evidence to each rank's status, and a status for each rank that has none. It overrides what a rank printed.
void add_python_evidence(const std::filesystem::path& folder, JobStatus& job);
void add_python_evidence(const std::vector<std::filesystem::path>& folders, JobStatus& job);

/// For a job whose `launched` processes all exited with 0: the status of the last group of ranks that they spawned, if
/// one of those died of a signal or an exception, or exited with an error that is no skipped test's.
std::optional<JobStatus> crashed_spawned_ranks(const std::filesystem::path& folder, int launched);

}  // namespace rankwise::failure
