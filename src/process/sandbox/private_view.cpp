#include "process/sandbox/private_view.hpp"

#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "base/error.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kLargestCopy = 16U << 20U;
constexpr std::uintmax_t kAllCopies = 256U << 20U;

bool reachable(const fs::path& path) {
  struct stat info = {};
  return lstat(path.c_str(), &info) == 0;
}

// Another process may remove an entry, as in /tmp, while the view is being built.
template <typename Action>
void unless_removed(const fs::path& entry, const Action& action) {
  try {
    action();
  } catch (const base::Error&) {
    if (reachable(entry)) {
      throw;
    }
  }
}

// An overlay mounts on GPFS, and later fails with stale handles.
bool is_gpfs(const fs::path& path) {
  constexpr long kMagic = 0x47504653;
  struct statfs info = {};
  return statfs(path.c_str(), &info) == 0 && info.f_type == kMagic;
}

fs::path make_directory(const fs::path& path) {
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    base::throw_errno("cannot create " + path.string());
  }
  return path;
}

}  // namespace

bool is_kernel_path(const fs::path& path) {
  return is_within(path, "/proc") || is_within(path, "/sys") || is_within(path, "/dev");
}

fs::path make_unique_directory(const fs::path& prefix) {
  std::string name = prefix.string() + "XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    base::throw_errno("cannot create a folder in " + prefix.parent_path().string());
  }
  return name;
}

PrivateView::PrivateView(const Path& private_dir, std::vector<Path> anchors, bool privileged)
    : anchors_(std::move(anchors)), privileged_(privileged) {
  const Path bookkeeping = make_unique_directory(private_dir / ".overlay-");
  staging_ = make_directory(bookkeeping / "staging");
  memory_ = make_directory(bookkeeping / "memory");
  mount_tmpfs(staging_);
  mount_tmpfs(memory_);
  // Without this, binding the output folder would copy the whole view into itself.
  if (mount(nullptr, staging_.c_str(), nullptr, MS_UNBINDABLE, nullptr) != 0) {
    base::throw_errno("cannot make " + staging_.string() + " unbindable");
  }
  choose_upper(private_dir, bookkeeping);
  // A user namespace cannot copy up another owner's folder, so each anchor's parents must exist in the upper layer.
  for (const Path& anchor : anchors_) {
    make_upper(anchor);
  }
}

// NFS and overlays (a container's root) cannot be upper layers. The writes then stay in memory.
void PrivateView::choose_upper(const Path& private_dir, const Path& bookkeeping) {
  int refusal = 0;
  for (const Path& place : {bookkeeping, memory_}) {
    const Path target = make_numbered(staging_);
    refusal = mount_overlay({make_numbered(memory_), make_numbered(place), make_numbered(place)}, target, privileged_);
    // An overlay that cannot use its work folder is mounted all the same, but read-only.
    if (refusal == 0 && is_read_only(target)) {
      refusal = EROFS;
    }
    if (refusal == 0) {
      work_ = place;
      upper_ = (place == memory_ ? memory_ : private_dir) / "files";
      return;
    }
  }
  errno = refusal;
  base::throw_errno("this system does not allow an overlay file system");
}

// An overlay shows the upper folder's mode and owner in place of the real ones.
fs::path PrivateView::make_upper(const Path& real) {
  const Path upper = real == "/" ? upper_ : make_upper(real.parent_path()) / real.filename();
  struct stat info = {};
  if (!reachable(upper) && stat(real.c_str(), &info) == 0) {
    make_directory(upper);
    if (privileged_) {
      // chown fails where NFS squashes root, and the folder is usable anyway.
      [[maybe_unused]] const int ignored = chown(upper.c_str(), info.st_uid, info.st_gid);
    }
    chmod(upper.c_str(), (info.st_mode & ALLPERMS) | S_IRWXU);
  }
  return upper;
}

fs::path PrivateView::make_numbered(const Path& parent, bool directory) {
  Path path = parent / std::to_string(next_number_++);
  if (directory) {
    return make_directory(path);
  }
  std::ofstream(path).close();
  return path;
}

bool PrivateView::copy_small_file(const Path& real, const Path& copy) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(real, error);
  if (error || size > kLargestCopy || copied_bytes_ + size > kAllCopies || access(real.c_str(), R_OK | W_OK) != 0 ||
      !fs::copy_file(real, copy, error)) {
    return false;
  }
  fs::last_write_time(copy, fs::last_write_time(real, error), error);
  copied_bytes_ += size;
  return true;
}

// Copies the links and small files of `real`. Returns the other entries, for which `replica` gets only a mount point.
std::vector<fs::path> PrivateView::fill_replica(const Path& real, const Path& replica) {
  std::vector<Path> parts;
  for (const auto& entry : fs::directory_iterator(real)) {
    const Path copy = replica / entry.path().filename();
    std::error_code error;
    const fs::file_status status = fs::symlink_status(entry.path(), error);
    if (error) {
      continue;
    }
    if (fs::is_symlink(status)) {
      fs::copy_symlink(entry.path(), copy, error);
    } else if (fs::is_directory(status)) {
      make_directory(copy);
      parts.push_back(entry.path());
    } else if (!copy_small_file(entry.path(), copy)) {
      std::ofstream(copy).close();
      parts.push_back(entry.path());
    }
  }
  return parts;
}

// The outermost mounts below `real`, and anchors if asked. Staging each of them covers the ones inside it.
std::vector<fs::path> PrivateView::nearest_below(const Path& real, bool with_anchors) const {
  std::vector<Path> candidates = table_.below(real);
  std::ranges::copy_if(anchors_, std::back_inserter(candidates),
                       [&](const Path& anchor) { return with_anchors && anchor != real && is_within(anchor, real); });
  std::ranges::sort(candidates);
  std::vector<Path> nearest;
  for (const Path& candidate : candidates) {
    if ((nearest.empty() || !is_within(candidate, nearest.back())) && reachable(candidate)) {
      nearest.push_back(candidate);
    }
  }
  return nearest;
}

void PrivateView::overlay_shared_memory(const Path& root) {
  const Path upper = make_numbered(memory_);
  chmod(upper.c_str(), ALLPERMS & ~(S_ISUID | S_ISGID));
  if (const Path target = make_numbered(staging_);
      mount_overlay({"/dev/shm", upper, make_numbered(memory_)}, target, privileged_) == 0 && !is_read_only(target)) {
    move_mount_to(target, root / "dev/shm");
  }
}

fs::path PrivateView::stage(const Path& real) {
  std::error_code error;
  const bool directory = fs::is_directory(real, error);
  const Path target = make_numbered(staging_, directory);
  if (is_kernel_path(real) && !is_within(real, "/dev/shm")) {
    bind_tree(real, target);
    return target;
  }

  // A user namespace may not look under the mounts it inherited, so it cannot overlay a folder that has any. Such a
  // folder is rebuilt entry by entry in a replica, which is overlaid instead.
  const bool split = !privileged_ && !table_.below(real).empty();
  const bool writable = !is_read_only(real) && access(real.c_str(), directory ? X_OK : W_OK) == 0;
  const bool overlay = directory && writable && (!split || access(real.c_str(), R_OK) == 0) && !is_gpfs(real);
  const Path lower = overlay && split ? make_numbered(memory_) : real;
  const std::vector<Path> parts = overlay && split ? fill_replica(real, lower) : nearest_below(real, !overlay);

  // Inner views first: the kernel complains about an upper folder inside one that is already in use.
  std::vector<Path> staged(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    unless_removed(parts[i], [&] { staged[i] = stage(parts[i]); });
  }
  if (!overlay || mount_overlay({lower, make_upper(real), make_numbered(work_)}, target, privileged_) != 0) {
    bind_read_only(real, target, table_);
    if (writable && (directory || fs::is_regular_file(real, error))) {
      make_upper(directory ? real : real.parent_path());  // An upper layer must not change once it is mounted.
      read_only_.push_back(real);
    }
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!staged[i].empty()) {
      unless_removed(parts[i], [&] { move_mount_to(staged[i], target / parts[i].lexically_relative(real)); });
    }
  }
  return target;
}

}  // namespace rankwise::process
