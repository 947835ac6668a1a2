#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "blame/story.hpp"

// What Python ranks leave in a folder as it happens: their calls, exceptions, exits and stacks.
namespace rankwise {

/// The variables that make any Python process of a job keep evidence in `folder`, which must exist. With `watch_data`
/// it also covers the data of calls, and races. It starts no process.
std::map<std::string, std::string> evidence_environment(const std::filesystem::path& folder, bool watch_data);

/// Those of them that a forked rank needs, which has Rankwise loaded already and arms itself.
std::map<std::string, std::string> evidence_settings(const std::filesystem::path& folder, bool watch_data);

/// Asks the Python processes on this host that keep evidence in `folder`, and still live, to write down their stacks
/// and the exception that they are handling. Waits a fraction of a second for them at most.
void ask_python_ranks(const std::filesystem::path& folder);

/// Adds that evidence to the stories, and a story for each rank that has none. It is surer than what a rank printed.
void add_python_evidence(const std::filesystem::path& folder, JobStory& job);
void add_python_evidence(const std::vector<std::filesystem::path>& folders, JobStory& job);

}  // namespace rankwise
