#include "process/sandbox/mounts.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "base/descriptor.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

// mountinfo writes white space and backslashes as a backslash and three octal digits.
std::string unescape(std::string text) {
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 1)) {
    text.replace(at, 4, 1, static_cast<char>(std::stoi(text.substr(at + 1, 3), nullptr, 8)));
  }
  return text;
}

void write_setting(const std::string& path, const std::string& text) {
  const base::Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (!file) {
    base::throw_errno("cannot open " + path);
  }
  base::write_all(file.get(), text, "cannot write " + path);
}

bool in_initial_user_namespace() {
  std::ifstream map("/proc/self/uid_map");
  uint32_t inside = 0;
  uint32_t outside = 0;
  uint32_t count = 0;
  return !(map >> inside >> outside >> count) || count == UINT32_MAX;
}

bool remount_read_only(const fs::path& target) {
  struct statvfs info = {};
  if (statvfs(target.c_str(), &info) != 0) {
    return false;
  }
  // A user namespace may not clear these flags, so they have to be repeated. ST_ and MS_ give them the same values.
  const auto kept = info.f_flag & (ST_NOSUID | ST_NODEV | ST_NOEXEC);
  return mount(nullptr, target.c_str(), nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, nullptr) == 0;
}

}  // namespace

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

bool is_read_only(const fs::path& path) {
  struct statvfs info = {};
  return statvfs(path.c_str(), &info) == 0 && (info.f_flag & ST_RDONLY) != 0;
}

MountTable::MountTable() {
  std::ifstream file("/proc/self/mountinfo");
  if (!file) {
    base::throw_errno("cannot read /proc/self/mountinfo");
  }
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string point;
    fields >> skipped >> skipped >> skipped >> skipped >> point;
    points_.insert(unescape(point));
  }
}

std::vector<fs::path> MountTable::below(const fs::path& folder) const {
  std::vector<fs::path> found;
  for (auto point = points_.upper_bound(folder); point != points_.end() && is_within(*point, folder); ++point) {
    found.push_back(*point);
  }
  return found;
}

bool enter_mount_namespace() {
  if (unshare(CLONE_NEWNS) != 0) {
    const uid_t user = geteuid();
    const gid_t group = getegid();
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) {
      base::throw_errno("this system does not allow a user namespace");
    }
    write_setting("/proc/self/setgroups", "deny");
    write_setting("/proc/self/uid_map", fmt::format("{0} {0} 1", user));
    write_setting("/proc/self/gid_map", fmt::format("{0} {0} 1", group));
  }
  if (mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0) {
    base::throw_errno("this system does not allow private mounts");
  }
  return in_initial_user_namespace();
}

void drop_namespace_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  if (geteuid() != 0 && syscall(SYS_capset, &header, none.data()) != 0) {
    base::throw_errno("cannot drop capabilities");
  }
}

void mount_tmpfs(const fs::path& target) {
  if (mount("rankwise", target.c_str(), "tmpfs", 0, "mode=700") != 0) {
    base::throw_errno("cannot mount a tmpfs on " + target.string());
  }
}

void bind_tree(const fs::path& source, const fs::path& target) {
  if (mount(source.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0) {
    base::throw_errno("cannot bind " + source.string());
  }
}

void bind_read_only(const fs::path& source, const fs::path& target, const MountTable& table) {
  bind_tree(source, target);
  if (!is_read_only(target) && !remount_read_only(target)) {
    base::throw_errno("cannot make " + source.string() + " read-only");
  }
  for (const fs::path& point : table.below(source)) {
    // Remounting fails for a hidden or unreachable mount, which the program cannot write to either.
    remount_read_only(target / point.lexically_relative(source));
  }
}

void move_mount_to(const fs::path& source, const fs::path& target) {
  if (mount(source.c_str(), target.c_str(), nullptr, MS_MOVE, nullptr) != 0) {
    base::throw_errno("cannot move a mount to " + target.string());
  }
}

void switch_root(const fs::path& root) {
  // pivot_root fails on an initramfs, and after a bare chroot the program could not make user namespaces of its own.
  if (chdir(root.c_str()) != 0 || mount(".", "/", nullptr, MS_MOVE, nullptr) != 0 || chroot(".") != 0) {
    base::throw_errno("cannot change to the private root");
  }
}

int mount_overlay(const OverlayLayers& layers, const fs::path& target, bool privileged) {
  // Layers are named by descriptor because commas and colons in a path would be read as separators.
  const auto open_layer = [](const fs::path& path) { return base::Descriptor(open(path.c_str(), O_PATH | O_CLOEXEC)); };
  const base::Descriptor lower = open_layer(layers.lower);
  const base::Descriptor upper = open_layer(layers.upper);
  const base::Descriptor work = open_layer(layers.work);
  const std::string base =
      fmt::format("lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{},index=off,{}",
                  lower.get(), upper.get(), work.get(), privileged ? "redirect_dir=on" : "userxattr");
  // Without the option "volatile" (Linux 5.10), each overlay flushes the whole upper file system when the run ends.
  for (const std::string& options : {base + ",volatile", base}) {
    if (mount("rankwise", target.c_str(), "overlay", 0, options.c_str()) == 0) {
      return 0;
    }
  }
  return errno;
}

}  // namespace rankwise::process
