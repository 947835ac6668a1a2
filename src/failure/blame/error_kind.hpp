#pragma once

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// Classifies an error by its text. Above all, this recognises a backend's report of a lost peer or a timeout.
RankError::Kind kind_of(const std::string& text);

}  // namespace rankwise::failure
