#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace rankwise::process {

/// Where a run's writes go instead of the user's files, and by which means.
struct SandboxPlan {
  /// A write to /a/b lands at private_dir/files/a/b. Each run needs a folder of its own.
  std::filesystem::path private_dir{};
  /// Paths that stay real and writable, such as the output folder and caches. Missing ones are skipped.
  std::vector<std::filesystem::path> shared{};
  /// Folders that must be writable even for a user who does not own their parents: cwd, home, the script's folder.
  std::vector<std::filesystem::path> anchors{};
  bool overlay = true;    ///< Overlay the file system in a mount namespace.
  bool tracer = false;    ///< Redirect the system calls that write where there is no overlay.
  bool landlock = false;  ///< With no overlay: have the kernel forbid any write to a real file.
};

/// Gives the calling process, which must have one thread, a view of the user's files in which its writes go to
/// plan.private_dir. /proc, /sys, devices and plan.shared stay real. A path that neither an overlay nor the tracer
/// covers is read-only. This guards against accidents, not against a program that tries to escape. If the tracer is
/// needed, the call returns in a child: see redirect_writes.
///
/// Throws Error, after which the process's view of the files is undefined and it should exit.
void enter_sandbox(const SandboxPlan& plan);

/// Tries the plan in a throw-away child, and returns the reason if it fails. Leaves no files.
std::optional<std::string> why_no_sandbox(const SandboxPlan& plan);

/// Calls `trial` in a throw-away child. Returns what it threw, or how the child ended if that was not with status 0.
std::optional<std::string> failure_in_child(const std::function<void()>& trial);

/// Like remove_all, but also removes the folders of mode 000 that an overlay leaves. Does not follow symbolic links.
void remove_tree(const std::filesystem::path& path) noexcept;

}  // namespace rankwise::process
