#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launch/job.hpp"

namespace rankwise {

/// Moves the calling process, which must have one thread, into a mount namespace where it sees the user's files but
/// its writes go to plan.private_dir. /proc, /sys, /dev and plan.shared stay real. A place that cannot be overlaid is
/// read-only. This guards against accidents, not against a program that tries to get out.
///
/// Throws Error, after which the process's view of the files is undefined and it should exit.
void enter_sandbox(const SandboxPlan& plan);

/// Tries the plan in a throw-away child and says why it cannot be had, if so. Leaves no files.
std::optional<std::string> sandbox_obstacle(const SandboxPlan& plan);

/// Like remove_all, but also removes the folders of mode 000 that an overlay leaves. Does not follow symbolic links.
void remove_tree(const std::filesystem::path& path) noexcept;

}  // namespace rankwise
