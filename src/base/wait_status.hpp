#pragma once

#include <sys/types.h>

// Forking a child, and the status with which it ends.
namespace rankwise::base {

/// As fork(), but throws Error on failure, and first flushes C's streams so that the child does not print them again.
pid_t fork_child();

/// Waits for a child, removes the file that its OpenMP may have left in /dev/shm, and returns its wait status.
int wait_for(pid_t child) noexcept;

/// The status as a shell reports it: the exit code, or kShellSignalBase plus the signal.
int shell_status(int wait_status);
inline constexpr int kShellSignalBase = 128;

/// Ends the calling process in the way that its child ended, so that its own parent sees no difference.
[[noreturn]] void end_like(int wait_status);

}  // namespace rankwise::base
