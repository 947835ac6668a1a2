#pragma once

#include <string_view>

#include "failure/blame/rank_status.hpp"

// Turns the errors of Rankwise's own backend into evidence about a job.
namespace rankwise::failure {

/// Empty unless the text is such an error. A disagreement counts as a lost peer, since every rank raises it.
std::optional<RankError::Kind> kind_of_backend_error(std::string_view text);

/// Adds what the ranks' errors say: who waited for whom, and whose call differed.
JobStatus with_backend_errors(JobStatus job);

}  // namespace rankwise::failure
