#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace rankwise::process {

/// Which writes are redirected, and where to.
struct RedirectPlan {
  /// A write to /a/b lands at private_dir/files/a/b. Several tracers may share the folder. It must be absolute.
  std::filesystem::path private_dir{};
  /// Canonical paths, and whether their subtrees are redirected. The longest match decides; with none, a path is real.
  std::map<std::string, bool> places{};
  /// Stored with the shared memory that the program creates, so that each tracer removes only its own.
  std::string owner = "rankwise";
};

/// A path as the program sees it, with every link above its last component resolved.
struct FileEntry {
  std::string path{};
  int error = 0;            ///< The errno of the lookup. A missing last component is no error.
  mode_t private_mode = 0;  ///< Zero if there is no private copy.
  mode_t real_mode = 0;     ///< Zero if there is no real file, or the program has removed it.
  bool is_redirected = false;
  bool needs_rewrite = false;  ///< The kernel would find something else under the name that the program gave.
  bool ends_in_slash = false;
  bool ends_in_dot = false;

  [[nodiscard]] mode_t mode() const { return private_mode != 0 ? private_mode : real_mode; }
  [[nodiscard]] bool exists() const { return mode() != 0; }
};

struct ListedFile {
  std::string name;
  std::uint64_t inode = 0;
  unsigned char type = 0;  ///< As dirent::d_type.
};

/// The program's view of the files: its private copies, over the real files that it has not removed.
///
/// No member function changes a real file. The functions that prepare a change leave the view as it is, so they may be
/// repeated; the program's own system call on `location` makes the change. They throw std::system_error with the errno
/// that the call must return.
class RedirectedFiles {
 public:
  explicit RedirectedFiles(RedirectPlan plan);

  enum class Follow : std::uint8_t { kNever, kToRead, kToWrite };

  /// Looks up an absolute path for `thread`. `follow` applies to a link in the last component.
  [[nodiscard]] FileEntry find(const std::string& path, Follow follow, pid_t thread) const;

  /// The program's name for a path that the kernel gives, which may be that of a private copy.
  [[nodiscard]] std::string seen_as(const std::string& path) const;
  [[nodiscard]] std::string location(const FileEntry& entry) const;
  [[nodiscard]] std::string private_path(const std::string& path) const { return files_ + path; }

  /// Whether the program has added to or removed from a folder.
  [[nodiscard]] bool has_changes(const FileEntry& folder) const;
  /// The entries of a folder in the view, without "." and "..".
  [[nodiscard]] std::vector<ListedFile> list(const FileEntry& folder) const;

  /// Makes the private folder in which `entry` can be created, if the real folder would allow that.
  void prepare_creation(const FileEntry& entry) const;
  /// Makes a private copy. A folder's copy is empty, and the real entries show through it.
  void copy(const FileEntry& entry, bool with_contents = true) const;
  /// Copies `entry` and all below it, and hides the real one, so that the copy can be renamed.
  void detach(const FileEntry& entry) const;
  /// Hides the real file. If there is no private copy, that removes the entry from the view.
  void hide(const FileEntry& entry) const;

  /// Lets a new file directly in /dev/shm be real, since devices and other processes map it. False for other paths.
  [[nodiscard]] bool claim_shared_memory(const std::string& path) const;
  void release_shared_memory(const std::string& path) const;

  /// Adds a system call to the list that `refused_calls` returns.
  void note_refusal(const std::string& call) const;

 private:
  struct Level;
  [[nodiscard]] bool is_redirected(const std::string& path) const;
  [[nodiscard]] Level look_up(const Level& folder, const std::string& name) const;
  void copy_folders(const std::string& path) const;
  void copy_tree(const FileEntry& entry) const;

  RedirectPlan plan_;
  std::string files_;
  std::string removed_;  // A file at removed_/a/b hides the real /a/b.
  std::string claims_;
};

/// Throws std::system_error unless the caller may write the real file or folder. A read-only mount does not count.
void require_permission(const std::string& path);

/// Removes the shared memory that a program has left on this host. An empty `owner` matches every owner.
void remove_shared_memory(const std::filesystem::path& private_dir, const std::string& owner = "") noexcept;

/// The system calls that were refused because their effect could not be redirected.
std::vector<std::string> refused_calls(const std::filesystem::path& private_dir);

}  // namespace rankwise::process
