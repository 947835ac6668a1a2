#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

// Unwinding the native stack of another process, with ptrace and libdw.
namespace rankwise::failure {

struct NativeStack {
  std::vector<std::string> frames{};  ///< Innermost first, as "function (library)".
  std::string error{};                ///< Why there are no frames, if the user should know.
};

/// The stack of a descendant's main thread, which is stopped for some milliseconds.
NativeStack stack_of(pid_t process);

/// The stack that a thread, now in a signal handler, had when the signal came.
NativeStack stack_at_signal(pid_t process, pid_t thread);

}  // namespace rankwise::failure
