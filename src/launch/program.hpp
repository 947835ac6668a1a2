#pragma once

#include <string>
#include <vector>

namespace rankwise {

/// Throws an Error that names the cause if `program` cannot be started.
void require_program(const std::vector<std::string>& program);

/// Replaces the calling process, or throws Error.
[[noreturn]] void exec_program(std::vector<std::string> command);

}  // namespace rankwise
