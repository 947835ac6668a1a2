#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "process/sandbox/mounts.hpp"

namespace rankwise::process {

/// Builds copy-on-write views of real folders. The caller must be in a mount namespace of its own. Paths are canonical.
class PrivateView {
 public:
  /// Throws Error when the system has no usable overlay file system.
  PrivateView(const std::filesystem::path& private_dir, std::vector<std::filesystem::path> anchors, bool privileged);

  /// Mounts a view of `real` and everything below it at a temporary place, and returns that place.
  std::filesystem::path stage(const std::filesystem::path& real);

  /// Tries to give /dev/shm in the view `root` an upper layer in memory, which disappears when the run ends.
  void overlay_shared_memory(const std::filesystem::path& root);

  /// The staged paths that could not be overlaid, and were made read-only instead.
  [[nodiscard]] const std::vector<std::filesystem::path>& read_only_places() const { return read_only_; }

 private:
  using Path = std::filesystem::path;

  void choose_upper(const Path& private_dir, const Path& bookkeeping);
  Path make_upper(const Path& real);
  Path make_numbered(const Path& parent, bool directory = true);
  std::vector<Path> fill_replica(const Path& real, const Path& replica);
  bool copy_small_file(const Path& real, const Path& copy);
  [[nodiscard]] std::vector<Path> nearest_below(const Path& real, bool with_anchors) const;

  MountTable table_;
  std::vector<Path> anchors_;
  std::vector<Path> read_only_;
  bool privileged_;
  Path staging_;
  Path memory_;
  Path upper_;
  Path work_;
  int next_number_ = 0;
  std::uintmax_t copied_bytes_ = 0;
};

/// Whether the path is in /proc, /sys or /dev, which stay real.
bool is_kernel_path(const std::filesystem::path& path);

/// Creates a folder whose name is `prefix` and a random suffix.
std::filesystem::path make_unique_directory(const std::filesystem::path& prefix);

}  // namespace rankwise::process
