#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "process/sandbox/redirected_files.hpp"

namespace rankwise::process {

/// Redirects the file system calls of the caller, which must have one thread, and of all that it starts.
///
/// The call forks, and returns in the child. The original process becomes the tracer: it exits as the child does, and
/// ends the child's descendants too. If the tracer is killed, the kernel kills them all before they make another call,
/// so no write ever reaches a real file. Throws Error if the system does not allow this.
///
/// A preloaded library would not do: safetensors, like other Rust and Go code, makes some calls without the C library.
void redirect_writes(const RedirectPlan& plan);

/// Kills a process. If it has become a tracer, it first kills its child and removes the shared memory.
void end_traced_or_kill(pid_t process);

/// Tries the tracer in a throw-away child, and returns the reason if it fails. `folder` is created and removed.
std::optional<std::string> why_no_tracer(const std::filesystem::path& folder);

}  // namespace rankwise::process
