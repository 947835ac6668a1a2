#include "process/sandbox/call_redirector.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>

#include "base/integers.hpp"
#include "base/proc.hpp"

namespace rankwise::process {
namespace {

using Follow = RedirectedFiles::Follow;

CallChange failure(int code) { return {.result = -code}; }

std::string descriptor_link(pid_t thread, int descriptor) {
  return descriptor == AT_FDCWD ? fmt::format("/proc/{}/cwd", thread)
                                : fmt::format("/proc/{}/fd/{}", thread, descriptor);
}

// The path of an open file, or "" if the descriptor is closed.
std::string descriptor_path(pid_t thread, int descriptor) {
  std::error_code closed;
  return std::filesystem::read_symlink(descriptor_link(thread, descriptor), closed);
}

std::int64_t field_in(const std::string& file, const std::string& field) {
  return base::leading_integer<std::int64_t>(base::proc_fields(file)[field]);
}

std::string directory_record(const ListedFile& file, std::int64_t next_position) {
  constexpr size_t kHeader = offsetof(dirent64, d_name);
  const size_t size = (kHeader + file.name.size() + 8) / 8 * 8;
  const dirent64 header{
      .d_ino = file.inode, .d_off = next_position, .d_reclen = static_cast<unsigned short>(size), .d_type = file.type};
  std::string record = std::string(reinterpret_cast<const char*>(&header), kHeader) + file.name;
  record.resize(size);
  return record;
}

}  // namespace

/// One call that names files by path or by descriptor.
class CallRedirector::Request {
 public:
  Request(const RedirectedFiles& files, const FileCall& call, const Registers& registers)
      : files_(files),
        call_(call),
        registers_(registers),
        thread_(registers.thread()),
        flags_(call.flags < 0 ? 0 : static_cast<int>(registers.argument(call.flags))) {}

  CallChange decide() {
    switch (call_.action) {
      case FileAction::kRead:
        return read(find(call_.first, following(Follow::kToRead)));
      case FileAction::kAccess:
        return access();
      case FileAction::kOpen:
        return open();
      case FileAction::kChange:
        return change();
      case FileAction::kChangeDescriptor:
        return change_descriptor();
      case FileAction::kCreate:
        return create();
      case FileAction::kUnlink:
      case FileAction::kRemoveFolder:
        return remove(call_.action == FileAction::kRemoveFolder || (flags_ & AT_REMOVEDIR) != 0);
      case FileAction::kRename:
        return rename();
      case FileAction::kLink:
        return link();
      case FileAction::kCurrentFolder:
        return current_folder();
      case FileAction::kBind:
      case FileAction::kConnect:
        return socket();
      default:
        files_.note_refusal(call_.name);
        return failure(EPERM);
    }
  }

 private:
  [[nodiscard]] Follow following(Follow otherwise) const {
    return !call_.follows || (flags_ & AT_SYMLINK_NOFOLLOW) != 0 ? Follow::kNever : otherwise;
  }

  [[nodiscard]] FileEntry find_path(int folder, const std::string& path, Follow follow) const {
    if (path.starts_with('/')) {
      return files_.find(path, follow, thread_);
    }
    const std::string base = descriptor_path(thread_, folder);
    return base.starts_with('/') ? files_.find(base + "/" + path, follow, thread_)
                                 : FileEntry{.error = base.empty() ? EBADF : ENOTDIR};
  }

  // A call with no path, or with an empty one and AT_EMPTY_PATH, is about its descriptor.
  [[nodiscard]] FileEntry find(PathArgument argument, Follow follow, bool to_write = false) const {
    const int folder = argument.folder < 0 ? AT_FDCWD : static_cast<int>(registers_.argument(argument.folder));
    const std::uint64_t address = argument.path < 0 ? 0 : registers_.argument(argument.path);
    const std::optional<std::string> path = address == 0 ? "" : read_text(thread_, address);
    if (!path || (address == 0 && folder == AT_FDCWD)) {
      return {.error = EFAULT};
    }
    if (!path->empty()) {
      const bool names_folder = path->ends_with('/') && call_.action <= FileAction::kChange;
      return find_path(folder, *path, follow == Follow::kNever && names_folder ? Follow::kToWrite : follow);
    }
    if (!to_write || (address != 0 && (flags_ & AT_EMPTY_PATH) == 0)) {
      return {.error = ENOENT};
    }
    FileEntry entry = files_.find(descriptor_link(thread_, folder), Follow::kToWrite, thread_);
    entry.error = entry.error == 0 && !entry.exists() ? EBADF : entry.error;
    return entry;
  }

  // Throws the lookup's error, so that no change is ever let through by a path that was not understood.
  [[nodiscard]] FileEntry find_to_write(PathArgument argument, Follow follow, bool must_exist) const {
    FileEntry entry = find(argument, follow, true);
    if (entry.error != 0 || (must_exist && !entry.exists())) {
      throw std::system_error(entry.error != 0 ? entry.error : ENOENT, std::generic_category());
    }
    return entry;
  }

  [[nodiscard]] CallChange redirected_to(const FileEntry& entry, PathArgument argument, CallChange change = {}) const {
    if (entry.needs_rewrite) {
      change.buffers[argument.path] = files_.location(entry) + '\0';
    }
    return change;
  }

  // The entry as it will be after its private copy has been made, or the file has been created.
  static FileEntry as_private(FileEntry entry) {
    entry.real_mode = entry.is_redirected ? 0 : entry.real_mode;
    entry.needs_rewrite |= entry.is_redirected;
    return entry;
  }

  [[nodiscard]] CallChange read(const FileEntry& entry) const {
    if (entry.needs_rewrite && (entry.error != 0 || !entry.exists())) {
      return failure(entry.error != 0 ? entry.error : ENOENT);
    }
    return redirected_to(entry, call_.first);
  }

  // access(2) follows the real file's permissions, but a read-only mount counts as writable.
  [[nodiscard]] CallChange access() const {
    const FileEntry entry = find(call_.first, following(Follow::kToRead));
    const bool asks_to_write = (registers_.argument(call_.first.path + 1) & W_OK) != 0;
    const bool shows_real = entry.private_mode == 0 ? entry.exists() : S_ISDIR(entry.real_mode);
    if (entry.error != 0 || !entry.is_redirected || !asks_to_write || !shows_real) {
      return read(entry);
    }
    require_permission(entry.path);
    return {.result = 0};
  }

  CallChange open() {
    const int flags = call_.flags < 0 ? O_CREAT | O_WRONLY | O_TRUNC : std::exchange(flags_, 0);
    const bool is_exclusive = (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0;
    const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0;
    const bool follows = (flags & O_NOFOLLOW) == 0 && !is_exclusive;
    if ((flags & O_PATH) != 0 || (!writes && (flags & O_CREAT) == 0)) {
      return read(find(call_.first, follows ? Follow::kToRead : Follow::kNever));
    }
    FileEntry entry = find_to_write(call_.first, follows ? Follow::kToWrite : Follow::kNever, (flags & O_CREAT) == 0);
    const bool is_unnamed = (flags & O_TMPFILE) == O_TMPFILE && S_ISDIR(entry.mode());
    if (!entry.is_redirected) {
      return redirected_to(entry, call_.first);
    }
    if (!entry.exists()) {
      entry.is_redirected = (flags & O_ACCMODE) != O_RDWR || !files_.claim_shared_memory(entry.path);
      return created(entry, call_.first);
    }
    if (is_exclusive) {
      return failure(EEXIST);
    }
    // The kernel refuses to write a folder or a link, and writing a device or a pipe changes no file.
    if (!is_unnamed && (!writes || !S_ISREG(entry.mode()))) {
      return redirected_to(entry, call_.first);
    }
    if (entry.private_mode == 0) {
      require_permission(entry.path);
    }
    files_.copy(entry, (flags & O_TRUNC) == 0);
    return redirected_to(as_private(entry), call_.first);
  }

  [[nodiscard]] CallChange created(const FileEntry& entry, PathArgument argument, CallChange change = {}) const {
    if (entry.is_redirected) {
      files_.prepare_creation(entry);
    }
    return redirected_to(as_private(entry), argument, std::move(change));
  }

  [[nodiscard]] CallChange change() const {
    const FileEntry entry = find_to_write(call_.first, following(Follow::kToWrite), true);
    if (entry.is_redirected) {
      files_.copy(entry);
    }
    return redirected_to(as_private(entry), call_.first);
  }

  // A descriptor cannot be redirected to a copy, so a change to a real file is skipped and reported as done.
  [[nodiscard]] CallChange change_descriptor() const {
    const FileEntry entry = find(call_.first, Follow::kToWrite, true);
    const std::string path = descriptor_path(thread_, static_cast<int>(registers_.argument(0)));
    const bool is_real = entry.is_redirected && files_.seen_as(path) == path;
    return is_real ? CallChange{.result = 0} : CallChange{};
  }

  [[nodiscard]] CallChange create() const {
    const FileEntry entry = find_to_write(call_.first, Follow::kNever, false);
    return entry.exists() ? failure(EEXIST) : created(entry, call_.first);
  }

  // The errno for removing or replacing `entry` as a folder or as another kind of file, or 0 if that is allowed.
  [[nodiscard]] int removal_error(const FileEntry& entry, bool as_folder) const {
    if (!S_ISDIR(entry.mode())) {
      return as_folder || entry.ends_in_slash ? ENOTDIR : 0;
    }
    if (!as_folder || entry.ends_in_dot) {
      return as_folder ? EINVAL : EISDIR;
    }
    return files_.list(entry).empty() ? 0 : ENOTEMPTY;
  }

  void require_removable(const FileEntry& entry) const {
    if (entry.real_mode != 0) {
      require_permission(std::filesystem::path(entry.path).parent_path());
    }
  }

  [[nodiscard]] CallChange remove(bool as_folder) const {
    const FileEntry entry = find_to_write(call_.first, Follow::kNever, true);
    if (!entry.is_redirected) {
      if (!entry.needs_rewrite) {  // A rewritten call may be repeated, and then needs the claim.
        files_.release_shared_memory(entry.path);
      }
      return redirected_to(entry, call_.first);
    }
    if (const int error = removal_error(entry, as_folder)) {
      return failure(error);
    }
    require_removable(entry);
    files_.hide(entry);
    return entry.private_mode == 0 ? CallChange{.result = 0} : redirected_to(entry, call_.first);
  }

  // Shared memory may be given another name in /dev/shm, as sem_open does.
  [[nodiscard]] FileEntry new_name_for(const FileEntry& source) const {
    FileEntry target = find_to_write(call_.second, Follow::kNever, false);
    if (!source.is_redirected && source.path.starts_with("/dev/shm/") && target.is_redirected && !target.exists()) {
      target.is_redirected = !files_.claim_shared_memory(target.path);
    }
    return target;
  }

  [[nodiscard]] CallChange rename() const {
    const FileEntry source = find_to_write(call_.first, Follow::kNever, true);
    const FileEntry target = new_name_for(source);
    const bool exchanges = (flags_ & RENAME_EXCHANGE) != 0;
    if (source.is_redirected != target.is_redirected) {
      return failure(EXDEV);
    }
    if (!source.is_redirected) {
      return redirected_to(target, call_.second, redirected_to(source, call_.first));
    }
    if (target.exists() ? (flags_ & RENAME_NOREPLACE) != 0 : exchanges) {
      return failure(exchanges ? ENOENT : EEXIST);
    }
    if (source.path == target.path) {
      return {.result = 0};
    }
    if (source.ends_in_dot || target.path.starts_with(source.path + "/")) {
      return failure(source.ends_in_dot ? EBUSY : EINVAL);
    }
    if (const int error = target.exists() && !exchanges ? removal_error(target, S_ISDIR(source.mode())) : 0) {
      return failure(error);
    }
    require_removable(source);
    files_.prepare_creation(target);
    files_.detach(source);
    if (exchanges || S_ISDIR(target.mode())) {
      files_.detach(target);
    }
    return redirected_to(as_private(target), call_.second, redirected_to(as_private(source), call_.first));
  }

  // The new name is linked to a private copy, because a write through it would otherwise reach the real file.
  [[nodiscard]] CallChange link() const {
    const bool follows = (flags_ & AT_SYMLINK_FOLLOW) != 0;
    const FileEntry source = find_to_write(call_.first, follows ? Follow::kToWrite : Follow::kNever, true);
    const FileEntry target = new_name_for(source);
    if (target.exists()) {
      return failure(EEXIST);
    }
    if (source.is_redirected != target.is_redirected && !source.path.starts_with("/proc/")) {
      return failure(EXDEV);
    }
    if (source.is_redirected) {
      files_.copy(source);
    }
    return created(target, call_.second, redirected_to(as_private(source), call_.first));
  }

  [[nodiscard]] CallChange current_folder() const {
    const std::string path = descriptor_path(thread_, AT_FDCWD);
    const std::string seen = files_.seen_as(path);
    if (seen == path || path.ends_with(" (deleted)")) {
      return {};
    }
    if (seen.size() >= registers_.argument(1)) {
      return failure(ERANGE);
    }
    return write_memory(thread_, registers_.argument(0), seen + '\0') ? CallChange{.result = std::ssize(seen) + 1}
                                                                      : failure(EFAULT);
  }

  [[nodiscard]] CallChange socket() const {
    constexpr size_t kHeader = offsetof(sockaddr_un, sun_path);
    const size_t size = std::min<size_t>(static_cast<socklen_t>(registers_.argument(2)), sizeof(sockaddr_un));
    const std::optional<std::string> bytes = read_memory(thread_, registers_.argument(1), size);
    sockaddr_un address{};
    if (!bytes) {
      return failure(EFAULT);
    }
    std::memcpy(&address, bytes->data(), size);
    if (address.sun_family != AF_UNIX || address.sun_path[0] == '\0') {
      return {};
    }
    const bool binds = call_.action == FileAction::kBind;
    FileEntry entry = find_path(AT_FDCWD, {address.sun_path, strnlen(address.sun_path, size - kHeader)},
                                binds ? Follow::kNever : Follow::kToRead);
    if (entry.error != 0 || entry.exists() == binds) {
      return failure(entry.error != 0 ? entry.error : (binds ? EADDRINUSE : ENOENT));
    }
    if (binds && entry.is_redirected) {
      files_.prepare_creation(entry);
      entry = as_private(entry);
    }
    if (!entry.needs_rewrite) {
      return {};
    }
    const std::string changed = bytes->substr(0, kHeader) + short_path(files_.location(entry)) + '\0';
    return {.buffers = {{1, changed}}, .numbers = {{2, changed.size()}}};
  }

  // A socket's path has at most 107 bytes, so a longer one is reached through a link to its folder.
  [[nodiscard]] std::string short_path(const std::filesystem::path& path) const {
    if (path.native().size() < sizeof(sockaddr_un::sun_path)) {
      return path;
    }
    const std::filesystem::path link = fmt::format("/dev/shm/rankwise-{:x}", std::random_device()());
    if (!files_.claim_shared_memory(link)) {
      throw std::system_error(ENAMETOOLONG, std::generic_category());
    }
    std::filesystem::create_directory_symlink(path.parent_path(), link);
    return link / path.filename();
  }

  const RedirectedFiles& files_;
  const FileCall& call_;
  const Registers& registers_;
  pid_t thread_;
  int flags_;
};

// The descriptor's own position is the index into the listing, so that rewinding and reopening need no handling.
CallChange CallRedirector::list(const Registers& registers) {
  const pid_t thread = registers.thread();
  const int descriptor = static_cast<int>(registers.argument(0));
  const std::string path = descriptor_path(thread, descriptor);
  const FileEntry folder = path.starts_with('/') ? files_.find(path, Follow::kNever, thread) : FileEntry{};
  if (!S_ISDIR(folder.mode()) || !files_.has_changes(folder)) {
    return {};
  }
  const std::pair key(static_cast<pid_t>(field_in(fmt::format("/proc/{}/status", thread), "Tgid")), descriptor);
  std::int64_t position = field_in(fmt::format("/proc/{}/fdinfo/{}", thread, descriptor), "pos");
  if (position == 0) {
    std::vector<ListedFile> files = files_.list(folder);
    files.insert(files.begin(), {{".", 1, DT_DIR}, {"..", 1, DT_DIR}});
    listings_[key] = {path, std::move(files)};
  }
  const auto listing = listings_.find(key);
  if (listing == listings_.end() || listing->second.folder != path) {
    return {};  // The kernel began this listing, before the folder's first change.
  }
  const std::vector<ListedFile>& files = listing->second.files;
  std::string records;
  for (; position < std::ssize(files); ++position) {
    const std::string record = directory_record(files[position], position + 1);
    if (records.size() + record.size() > static_cast<unsigned>(registers.argument(2))) {
      break;
    }
    records += record;
  }
  if (records.empty() && position < std::ssize(files)) {
    return failure(EINVAL);
  }
  if (!write_memory(thread, registers.argument(1), records)) {
    return failure(EFAULT);
  }
  return {.result = std::ssize(records), .number = SYS_lseek, .numbers = {{1, position}, {2, SEEK_SET}}};
}

CallChange CallRedirector::redirect(const FileCall& call, const Registers& registers) {
  try {
    return call.action == FileAction::kList ? list(registers) : Request(files_, call, registers).decide();
  } catch (const std::system_error& error) {
    return failure(error.code().value());
  }
}

void CallRedirector::forget(pid_t process) {
  listings_.erase(listings_.lower_bound({process, 0}), listings_.lower_bound({process + 1, 0}));
}

}  // namespace rankwise::process
