#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "process/job.hpp"

namespace rankwise::process {

/// Gives the calling process, which must have one thread, a view of the user's files in which its writes go to
/// plan.private_dir. /proc, /sys, devices and plan.shared stay real. With neither an overlay nor a tracer, a place is
/// read-only. This guards against accidents, not against a program that tries to get out. Where the tracer is needed,
/// it returns in a child: see redirect_writes.
///
/// Throws Error, after which the process's view of the files is undefined and it should exit.
void enter_sandbox(const SandboxPlan& plan);

/// Tries the plan in a throw-away child and says why it cannot be had, if so. Leaves no files.
std::optional<std::string> sandbox_obstacle(const SandboxPlan& plan);

/// Like remove_all, but also removes the folders of mode 000 that an overlay leaves. Does not follow symbolic links.
void remove_tree(const std::filesystem::path& path) noexcept;

}  // namespace rankwise::process
