#pragma once

#include <optional>
#include <string_view>

#include "blame/story.hpp"

// The errors of Rankwise's own backend name the peers at fault. src/shm/call.cpp has their wording.
namespace rankwise {

/// Empty for any other text. A disagreement counts as a lost peer, since every rank raises it.
std::optional<Complaint::Kind> kind_of_testimony(std::string_view text);

/// Adds what those errors say to what is known already: who waited for whom, and whose call differed.
JobStory with_testimony(JobStory job);

}  // namespace rankwise
