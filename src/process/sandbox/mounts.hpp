#pragma once

#include <filesystem>
#include <set>
#include <vector>

// The mount operations from which PrivateView builds a view of the file system.
namespace rankwise::process {

/// Whether `path` is `folder` or lies below it. Both must be canonical.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& folder);

bool is_read_only(const std::filesystem::path& path);

/// The mount points of the caller's namespace at the time of construction.
class MountTable {
 public:
  MountTable();

  [[nodiscard]] std::vector<std::filesystem::path> below(const std::filesystem::path& folder) const;

 private:
  std::set<std::filesystem::path> points_;
};

/// Moves the caller into a new mount namespace, inside a user namespace if it lacks the privilege. Returns whether the
/// caller has the privileges of the machine's root.
bool enter_mount_namespace();

/// Gives up the capabilities that a user namespace grants, as exec would.
void drop_namespace_capabilities();

/// These five functions throw Error.
void mount_tmpfs(const std::filesystem::path& target);
void bind_tree(const std::filesystem::path& source, const std::filesystem::path& target);
void bind_read_only(const std::filesystem::path& source, const std::filesystem::path& target, const MountTable& table);
void move_mount_to(const std::filesystem::path& source, const std::filesystem::path& target);
void switch_root(const std::filesystem::path& root);

struct OverlayLayers {
  std::filesystem::path lower;
  std::filesystem::path upper;
  std::filesystem::path work;
};

/// Returns 0, or the errno with which the kernel refused.
int mount_overlay(const OverlayLayers& layers, const std::filesystem::path& target, bool privileged);

}  // namespace rankwise::process
