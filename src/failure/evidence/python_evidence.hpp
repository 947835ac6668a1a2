#pragma once

#include <filesystem>
#include <vector>

#include "failure/blame/rank_status.hpp"

// What Python ranks leave in a folder as it happens: their calls, exceptions, exits and stacks.
namespace rankwise::failure {

/// Adds that evidence to the stories, and a story for each rank that has none. It is surer than what a rank printed.
void add_python_evidence(const std::filesystem::path& folder, JobStatus& job);
void add_python_evidence(const std::vector<std::filesystem::path>& folders, JobStatus& job);

/// For a job whose `launched` processes all exited with 0: the story of the last group of ranks that they spawned, if
/// one of those died of a signal or an exception, or exited with an error that is no skipped test's.
std::optional<JobStatus> crashed_spawned_ranks(const std::filesystem::path& folder, int launched);

}  // namespace rankwise::failure
