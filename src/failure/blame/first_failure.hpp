#pragma once

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// The first point of failure, then any failures that are independent of it. Equal ones are folded together, and
/// victims are listed under the first. Empty when nothing is wrong.
std::vector<report::Finding> first_failure(const JobStatus& job);

/// "SIGSEGV".
std::string signal_name(int number);

}  // namespace rankwise::failure
