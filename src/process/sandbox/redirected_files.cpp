#include "process/sandbox/redirected_files.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <memory>
#include <random>
#include <set>

#include "base/descriptor.hpp"
#include "base/host.hpp"
#include "process/sandbox/sandbox.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 40;  // As in the kernel.
constexpr std::string_view kSharedMemory = "/dev/shm/";

[[noreturn]] void fail_with(int code) { throw std::system_error(code, std::generic_category()); }

void require_success(int result, int tolerated = 0) {
  if (result < 0 && errno != tolerated) {
    fail_with(errno);
  }
}

mode_t mode_of(const std::string& path) {
  struct stat info = {};
  return lstat(path.c_str(), &info) == 0 ? info.st_mode : 0;
}

bool lies_within(const std::string& path, const std::string& folder) {
  return folder == "/" || (path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/'));
}

std::string folder_of(const std::string& path) { return path.substr(0, std::max<size_t>(1, path.rfind('/'))); }

bool is_shared_memory(const std::string& path) {
  return path.starts_with(kSharedMemory) && path.rfind('/') + 1 == kSharedMemory.size();
}

// Puts the components of `path` on a stack, the first on top.
void push_components(const std::string& path, std::vector<std::string>& stack) {
  for (size_t end = path.size(); end > 0;) {
    const size_t slash = path.rfind('/', end - 1);
    const size_t begin = slash == std::string::npos ? 0 : slash + 1;
    if (begin < end) {
      stack.push_back(path.substr(begin, end - begin));
    }
    end = begin == 0 ? 0 : slash;
  }
}

std::vector<ListedFile> read_folder(const std::string& path) {
  std::vector<ListedFile> files;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  while (const dirent* file = folder ? readdir(folder.get()) : nullptr) {
    if (const std::string name = file->d_name; name != "." && name != "..") {
      files.push_back({name, file->d_ino, file->d_type});
    }
  }
  return files;
}

void copy_attributes(const struct stat& info, const std::string& copy) {
  // Only root may give a file away, and anyone else's copy is usable all the same.
  [[maybe_unused]] const int ignored = lchown(copy.c_str(), info.st_uid, info.st_gid);
  if (!S_ISLNK(info.st_mode)) {
    chmod(copy.c_str(), (info.st_mode & ALLPERMS) | (S_ISDIR(info.st_mode) ? S_IRWXU : 0));
  }
  const std::array<timespec, 2> times{info.st_atim, info.st_mtim};
  utimensat(AT_FDCWD, copy.c_str(), times.data(), AT_SYMLINK_NOFOLLOW);
}

fs::path claims_in(const fs::path& private_dir) { return private_dir / "shared-memory" / base::host_name(); }

}  // namespace

struct RedirectedFiles::Level {
  FileEntry entry{};
  // Whether an entry below this one can have a private copy, be hidden, or be real.
  bool has_private = true;
  bool has_removed = true;
  bool has_real = true;
};

RedirectedFiles::RedirectedFiles(RedirectPlan plan) : plan_(std::move(plan)) {
  for (const char* name : {"files", "removed", "tmp"}) {
    fs::create_directories(plan_.private_dir / name);
  }
  plan_.private_dir = fs::canonical(plan_.private_dir);
  plan_.places[plan_.private_dir] = false;
  files_ = plan_.private_dir / "files";
  removed_ = plan_.private_dir / "removed";
  claims_ = claims_in(plan_.private_dir) / "";
  fs::create_directories(claims_);
}

bool RedirectedFiles::is_redirected(const std::string& path) const {
  if (is_shared_memory(path) && mode_of(claims_ + path.substr(kSharedMemory.size())) != 0) {
    return false;
  }
  // A folder sorts before all that it holds, so the last match is the longest.
  const auto place = std::find_if(plan_.places.rbegin(), plan_.places.rend(),
                                  [&](const auto& each) { return lies_within(path, each.first); });
  return place != plan_.places.rend() && place->second;
}

std::string RedirectedFiles::seen_as(const std::string& path) const {
  return !lies_within(path, files_) ? path : (path == files_ ? "/" : path.substr(files_.size()));
}

std::string RedirectedFiles::location(const FileEntry& entry) const {
  const bool is_real = !entry.is_redirected || (entry.private_mode == 0 && entry.real_mode != 0);
  return (is_real ? entry.path : private_path(entry.path)) + (entry.ends_in_slash ? "/" : "");
}

RedirectedFiles::Level RedirectedFiles::look_up(const Level& folder, const std::string& name) const {
  Level level{.entry = {.path = (folder.entry.path == "/" ? "/" : folder.entry.path + "/") + name}};
  FileEntry& entry = level.entry;
  entry.is_redirected = is_redirected(entry.path);
  const mode_t mark = entry.is_redirected && folder.has_removed ? mode_of(removed_ + entry.path) : 0;
  const bool is_hidden = entry.is_redirected && (S_ISREG(mark) || !folder.has_real);
  if (!is_hidden) {
    entry.real_mode = mode_of(entry.path);
    entry.error = entry.real_mode == 0 && errno != ENOENT ? errno : 0;
  }
  if (entry.is_redirected) {
    entry.private_mode = folder.has_private ? mode_of(private_path(entry.path)) : 0;
    level.has_private = S_ISDIR(entry.private_mode);
    level.has_removed = S_ISDIR(mark);
    level.has_real = S_ISDIR(entry.real_mode);
    entry.needs_rewrite = is_hidden || (entry.private_mode != 0 && !(level.has_private && level.has_real));
  }
  return level;
}

FileEntry RedirectedFiles::find(const std::string& path, Follow follow, pid_t thread) const {
  const std::string seen = seen_as(path);
  bool needs_rewrite = seen != path;
  std::vector<std::string> pending;
  push_components(seen, pending);
  const bool ends_in_dot = !pending.empty() && (pending.front() == "." || pending.front() == "..");
  const bool ends_in_slash = path.ends_with('/');
  std::vector<Level> levels{{.entry = {.path = "/", .real_mode = S_IFDIR, .is_redirected = is_redirected("/")}}};
  const auto result = [&](int error) {
    FileEntry entry = std::move(levels.back().entry);
    entry.error = error;
    entry.needs_rewrite = needs_rewrite || entry.private_mode != 0;
    entry.ends_in_slash = ends_in_slash;
    entry.ends_in_dot = ends_in_dot;
    return entry;
  };
  for (int links = 0; !pending.empty();) {
    std::string name = std::move(pending.back());
    pending.pop_back();
    if (const FileEntry& folder = levels.back().entry; !S_ISDIR(folder.mode())) {
      return result(folder.exists() ? ENOTDIR : ENOENT);
    }
    if (name == "." || name == "..") {
      levels.resize(name == ".." && levels.size() > 1 ? levels.size() - 1 : levels.size());
      continue;
    }
    if (levels.back().entry.path == "/proc" && (name == "self" || name == "thread-self") && !pending.empty()) {
      name = std::to_string(thread);
    }
    const FileEntry& entry = levels.emplace_back(look_up(levels.back(), name)).entry;
    needs_rewrite |= entry.needs_rewrite;
    if (entry.error != 0) {
      return result(entry.error);
    }
    if (!S_ISLNK(entry.mode()) || (pending.empty() && follow == Follow::kNever)) {
      continue;
    }
    std::error_code failure;
    const std::string text = fs::read_symlink(location(entry), failure);
    // A link in /proc stands for an open file. The kernel may follow it, unless that gives new write access to a real
    // file.
    const bool has_name = text.starts_with('/') && !text.ends_with(" (deleted)");
    const bool is_writable = entry.path.find("/fd/") != std::string::npos && (entry.mode() & S_IWUSR) != 0;
    if (pending.empty() && entry.path.starts_with("/proc/") &&
        (follow == Follow::kToRead || !has_name || is_writable)) {
      break;
    }
    if (failure || ++links > kMostLinks) {
      return result(failure ? failure.value() : ELOOP);
    }
    levels.resize(text.starts_with('/') ? 1 : levels.size() - 1);
    needs_rewrite |= seen_as(text) != text;
    push_components(seen_as(text), pending);
  }
  return result(0);
}

bool RedirectedFiles::has_changes(const FileEntry& folder) const {
  return folder.is_redirected &&
         (S_ISDIR(mode_of(private_path(folder.path))) || S_ISDIR(mode_of(removed_ + folder.path)));
}

std::vector<ListedFile> RedirectedFiles::list(const FileEntry& folder) const {
  std::vector<ListedFile> files = read_folder(private_path(folder.path));
  std::set<std::string> covered;
  std::ranges::transform(files, std::inserter(covered, covered.end()), &ListedFile::name);
  for (const ListedFile& mark : read_folder(removed_ + folder.path)) {
    if (S_ISREG(mode_of(removed_ + folder.path + "/" + mark.name))) {
      covered.insert(mark.name);
    }
  }
  if (S_ISDIR(folder.real_mode)) {
    std::ranges::copy_if(read_folder(folder.path), std::back_inserter(files),
                         [&](const ListedFile& file) { return !covered.contains(file.name); });
  }
  return files;
}

void RedirectedFiles::copy_folders(const std::string& path) const {
  const std::string copy = private_path(path);
  if (path == "/" || mode_of(copy) != 0) {
    return;
  }
  copy_folders(folder_of(path));
  struct stat info = {};
  require_success(stat(path.c_str(), &info));
  require_success(mkdir(copy.c_str(), S_IRWXU), EEXIST);
  copy_attributes(info, copy);
}

void RedirectedFiles::prepare_creation(const FileEntry& entry) const {
  const std::string folder = folder_of(entry.path);
  if (find(folder, Follow::kNever, 0).real_mode != 0) {
    require_permission(folder);
  }
  copy_folders(folder);
}

void RedirectedFiles::copy(const FileEntry& entry, bool with_contents) const {
  if (entry.private_mode != 0 || S_ISDIR(entry.real_mode)) {
    copy_folders(entry.path);
    return;
  }
  copy_folders(folder_of(entry.path));
  struct stat info = {};
  require_success(lstat(entry.path.c_str(), &info));
  // Another tracer may be copying the same file, so the copy gets its name only when it is whole.
  std::random_device random;
  const std::string temporary = plan_.private_dir / "tmp" / (std::to_string(random()) + std::to_string(random()));
  std::error_code failure;
  if (S_ISLNK(info.st_mode)) {
    fs::copy_symlink(entry.path, temporary, failure);
  } else if (S_ISREG(info.st_mode) && with_contents) {
    fs::copy_file(entry.path, temporary, failure);
  } else if (mknod(temporary.c_str(), info.st_mode, info.st_rdev) != 0) {
    failure.assign(errno, std::generic_category());
  }
  copy_attributes(info, temporary);
  if (!failure && link(temporary.c_str(), private_path(entry.path).c_str()) != 0 && errno != EEXIST) {
    failure.assign(errno, std::generic_category());
  }
  unlink(temporary.c_str());
  if (failure) {
    fail_with(failure.value());
  }
}

void RedirectedFiles::copy_tree(const FileEntry& entry) const {
  if (!entry.is_redirected) {
    fail_with(EBUSY);  // The folder holds the traces or a cache, and is treated like a mount point.
  }
  copy(entry);
  if (S_ISDIR(entry.mode()) && entry.real_mode != 0) {
    for (const ListedFile& file : list(entry)) {
      copy_tree(find(entry.path + "/" + file.name, Follow::kNever, 0));
    }
  }
}

void RedirectedFiles::detach(const FileEntry& entry) const {
  copy_tree(entry);
  hide(entry);
}

void RedirectedFiles::hide(const FileEntry& entry) const {
  if (entry.real_mode != 0) {
    const std::string mark = removed_ + entry.path;
    fs::create_directories(folder_of(mark));
    if (S_ISDIR(mode_of(mark))) {
      remove_tree(mark);
    }
    require_success(base::Descriptor(open(mark.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)).get());
  }
}

bool RedirectedFiles::claim_shared_memory(const std::string& path) const {
  if (!is_shared_memory(path) || mode_of(path) != 0) {
    return false;
  }
  require_success(symlink(plan_.owner.c_str(), (claims_ + path.substr(kSharedMemory.size())).c_str()), EEXIST);
  return true;
}

void RedirectedFiles::release_shared_memory(const std::string& path) const {
  if (is_shared_memory(path)) {
    unlink((claims_ + path.substr(kSharedMemory.size())).c_str());
  }
}

void RedirectedFiles::note_refusal(const std::string& call) const {
  std::ofstream(plan_.private_dir / "refused", std::ios::app) << call << '\n';
}

void require_permission(const std::string& path) {
  require_success(faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS), EROFS);
}

void remove_shared_memory(const fs::path& private_dir, const std::string& owner) noexcept {
  const fs::path claims = claims_in(private_dir);
  for (const ListedFile& claim : read_folder(claims)) {
    if (std::error_code gone; owner.empty() || fs::read_symlink(claims / claim.name, gone) == owner) {
      unlink((std::string(kSharedMemory) + claim.name).c_str());
      unlink((claims / claim.name).c_str());
    }
  }
}

std::vector<std::string> refused_calls(const fs::path& private_dir) {
  std::ifstream file(private_dir / "refused");
  const std::set<std::string> calls(std::istream_iterator<std::string>(file), {});
  return {calls.begin(), calls.end()};
}

}  // namespace rankwise::process
