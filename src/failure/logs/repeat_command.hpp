#pragma once

#include <string>
#include <vector>

#include "failure/logs/test_tracker.hpp"

namespace rankwise::failure {

/// The arguments that run a test or a job again, or none. Logs are not to be trusted: the program is always python,
/// pytest or torchrun, and a command with any part that is not a plain path, name or option is not offered.
std::vector<std::string> repeat_command(const LogScope& scope);

}  // namespace rankwise::failure
