#include "process/sandbox/sandbox.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/descriptor.hpp"
#include "base/wait_status.hpp"
#include "process/sandbox/landlock.hpp"
#include "process/sandbox/private_view.hpp"
#include "process/sandbox/tracer.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

// The paths that exist, made canonical, and sorted so that a folder comes before its contents.
std::vector<fs::path> existing(const std::vector<fs::path>& paths) {
  std::vector<fs::path> found;
  for (const fs::path& path : paths) {
    std::error_code error;
    if (fs::path real = fs::canonical(path, error); !error) {
      found.push_back(std::move(real));
    }
  }
  std::ranges::sort(found);
  return found;
}

std::vector<fs::path> anchor_folders(const SandboxPlan& plan, const fs::path& cwd) {
  std::vector<fs::path> anchors = plan.anchors;
  anchors.insert(anchors.end(), {cwd, "/tmp", "/var/tmp"});
  if (const char* temporary = std::getenv("TMPDIR")) {
    anchors.emplace_back(temporary);
  }
  anchors = existing(anchors);
  std::erase_if(anchors, [](const fs::path& anchor) { return !fs::is_directory(anchor); });
  return anchors;
}

void create_folder(const fs::path& path) {
  std::error_code error;
  if (fs::create_directories(path, error); error) {
    throw base::Error("cannot create " + path.string() + ": " + error.message());
  }
}

// Returns the paths that were writable, and are now read-only because they could not be overlaid.
std::vector<fs::path> enter_overlay(const SandboxPlan& plan) {
  const fs::path cwd = fs::current_path();
  if (is_kernel_path(cwd) && !is_within(cwd, "/dev/shm")) {
    throw base::Error("the working directory " + cwd.string() + " cannot be overlaid; start from another");
  }
  const std::vector<fs::path> shared = existing(plan.shared);
  const bool privileged = enter_mount_namespace();
  PrivateView view(fs::canonical(plan.private_dir), anchor_folders(plan, cwd), privileged);
  const fs::path root = view.stage("/");
  view.overlay_shared_memory(root);

  // A project that happens to lie in /dev/shm or in a cache folder is still the user's.
  bool cwd_exposed = is_kernel_path(cwd);
  const auto holds_cwd = [&](const fs::path& path) { return path != cwd && is_within(cwd, path); };
  for (const fs::path& path : shared) {
    if (holds_cwd(path)) {
      bind_tree(path, root / path.relative_path());
      cwd_exposed = true;
    }
  }
  if (cwd_exposed) {
    move_mount_to(view.stage(cwd), root / cwd.relative_path());
  }
  for (const fs::path& path : shared) {
    if (!holds_cwd(path)) {
      bind_tree(path, root / path.relative_path());
    }
  }

  if (!plan.tracer && is_read_only(root / cwd.relative_path()) && !is_read_only(cwd)) {
    throw base::Error("the file system of the working directory " + cwd.string() + " cannot be overlaid");
  }
  switch_root(root);
  drop_namespace_capabilities();
  fs::current_path(cwd);
  return view.read_only_places();
}

// Redirects `roots`, or with no roots everything except the kernel's folders. Shared paths always stay real.
RedirectPlan redirection_of(const SandboxPlan& plan, const std::vector<fs::path>& roots) {
  RedirectPlan redirection{.private_dir = plan.private_dir, .owner = std::to_string(getpid())};
  if (roots.empty()) {
    redirection.places = {{"/", true}, {"/proc", false}, {"/sys", false}, {"/dev", false}, {"/dev/shm", true}};
  }
  for (const fs::path& root : roots) {
    redirection.places[root] = true;
  }
  // A project that happens to lie in a cache folder is still the user's.
  if (const fs::path cwd = fs::current_path();
      roots.empty() ? !is_kernel_path(cwd)
                    : std::ranges::any_of(roots, [&](const fs::path& root) { return is_within(cwd, root); })) {
    redirection.places[cwd] = true;
  }
  for (const fs::path& path : existing(plan.shared)) {
    redirection.places[path] = false;
  }
  return redirection;
}

}  // namespace

void enter_sandbox(const SandboxPlan& plan) {
  try {
    create_folder(plan.private_dir);
    const std::vector<fs::path> read_only = plan.overlay ? enter_overlay(plan) : std::vector<fs::path>{};
    if (plan.tracer && (!plan.overlay || !read_only.empty())) {
      redirect_writes(redirection_of(plan, read_only));
    }
    if (plan.landlock && !plan.overlay) {
      std::vector<fs::path> writable = plan.shared;
      writable.push_back(plan.private_dir);
      forbid_writes_outside(writable);
    }
  } catch (const fs::filesystem_error& error) {
    throw base::Error(error.what());
  }
}

std::optional<std::string> why_no_sandbox(const SandboxPlan& plan) {
  std::error_code ignored;
  std::vector<fs::path> missing;
  for (fs::path path = plan.private_dir; path.has_relative_path() && !fs::exists(fs::symlink_status(path, ignored));
       path = path.parent_path()) {
    missing.push_back(path);
  }
  std::optional<std::string> reason;
  SandboxPlan trial = plan;
  trial.private_dir.clear();
  try {
    create_folder(plan.private_dir);
    trial.private_dir = make_unique_directory(plan.private_dir / "trial-");
    reason = failure_in_child([&] { enter_sandbox(trial); });
  } catch (const base::Error& error) {
    reason = error.what();
  }
  remove_tree(trial.private_dir);
  for (const fs::path& path : missing) {
    rmdir(path.c_str());
  }
  return reason;
}

std::optional<std::string> failure_in_child(const std::function<void()>& trial) {
  base::Channel pipe = base::make_pipe();
  const pid_t child = base::fork_child();
  if (child == 0) {
    try {
      trial();
      _exit(0);
    } catch (const std::exception& error) {
      dprintf(pipe.child.get(), "%s", error.what());
      _exit(1);
    }
  }
  pipe.child.reset();
  std::string reason = base::read_some(pipe.parent.get());
  const int status = base::wait_for(child);
  if (reason.empty() && status != 0) {
    reason = "the trial process ended with status " + std::to_string(base::shell_status(status));
  }
  return reason.empty() ? std::nullopt : std::optional(reason);
}

void remove_tree(const fs::path& path) noexcept {
  std::error_code error;
  if (fs::is_directory(fs::symlink_status(path, error))) {
    chmod(path.c_str(), S_IRWXU);
    for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      remove_tree(entry->path());
    }
  }
  fs::remove(path, error);
}

}  // namespace rankwise::process
