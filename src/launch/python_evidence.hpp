#pragma once

#include <filesystem>
#include <vector>

#include "blame/story.hpp"

// What Python ranks leave in a folder as it happens: their calls, exceptions, exits and stacks.
namespace rankwise {

/// Adds that evidence to the stories, and a story for each rank that has none. It is surer than what a rank printed.
void add_python_evidence(const std::filesystem::path& folder, JobStory& job);
void add_python_evidence(const std::vector<std::filesystem::path>& folders, JobStory& job);

}  // namespace rankwise
