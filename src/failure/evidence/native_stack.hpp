#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace rankwise::failure {

struct NativeStack {
  std::vector<std::string> frames{};  ///< Innermost first, as "function (library)".
  std::string obstacle{};             ///< Why there are none, if the user should know.
};

/// Where the main thread of a descendant is. It is stopped for some milliseconds, and then goes on.
NativeStack stack_of(pid_t process);

/// Where a thread that is now in a signal handler was when the signal came.
NativeStack stack_at_signal(pid_t process, pid_t thread);

}  // namespace rankwise::failure
