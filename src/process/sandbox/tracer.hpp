#pragma once

#include <optional>
#include <string>

#include "process/sandbox/redirected_files.hpp"

namespace rankwise::process {

/// Redirects the file system calls of the caller, which must have one thread, and of all that it starts.
///
/// It forks, and returns in the child. The original process becomes the tracer: it ends as the child does, and ends
/// the child's descendants with it. If the tracer is killed, the kernel kills them all before they make another call,
/// so no write ever reaches a real file. Throws Error if the system does not allow this.
///
/// A preloaded library would not do: safetensors, like other Rust and Go code, makes some calls without the C library.
void redirect_writes(const RedirectPlan& plan);

/// Kills a process. One that has become a tracer kills its child instead, removes its shared memory, and ends likewise.
void end_traced_or_kill(pid_t process);

/// Tries it in a throw-away child and says why it cannot be had, if so. `folder` is created, used and removed.
std::optional<std::string> redirection_obstacle(const std::filesystem::path& folder);

}  // namespace rankwise::process
