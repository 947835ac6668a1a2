#pragma once

#include <optional>
#include <string_view>

#include "failure/blame/rank_status.hpp"

// The errors of Rankwise's own backend name the peers at fault. src/runtime/backend/shm/call.cpp has their wording.
namespace rankwise::failure {

/// Empty for any other text. A disagreement counts as a lost peer, since every rank raises it.
std::optional<RankError::Kind> kind_of_testimony(std::string_view text);

/// Adds what those errors say to what is known already: who waited for whom, and whose call differed.
JobStatus with_testimony(JobStatus job);

}  // namespace rankwise::failure
