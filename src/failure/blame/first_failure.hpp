#pragma once

#include <string>
#include <vector>

#include "blame/story.hpp"

namespace rankwise {

/// The first point of failure, then any failures that are independent of it. Equal ones are folded together, and
/// victims are listed under the first. Empty when nothing is wrong.
std::vector<Finding> first_failure(const JobStory& job);

/// "SIGSEGV".
std::string signal_name(int number);

}  // namespace rankwise
