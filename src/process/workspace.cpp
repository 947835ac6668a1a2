#include "process/workspace.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "base/host.hpp"
#include "process/sandbox/sandbox.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

// The file that lists the entries which a check has made, one per line. No other entry is ever removed.
constexpr const char* kIndex = ".rankwise-check";

bool is_own_file(const fs::path& file) {
  const std::string name = file.filename();
  const std::string folder = file.parent_path().filename();
  const bool is_of_rank = name.starts_with("rank-");
  const size_t hexadecimal = std::min(name.find_first_not_of("0123456789abcdef-"), name.size());
  if (folder == "logs") {
    return is_of_rank && (name.ends_with(".log") || name.ends_with(".out") || name.ends_with(".err"));
  }
  if (folder == "tensors" || folder == "weights") {
    return name.starts_with('.') || name.substr(hexadecimal).starts_with(".safetensors");
  }
  if (folder == "hosts") {
    return name == "order" || name.starts_with('.') || hexadecimal == name.size() || name.ends_with(".tmp");
  }
  if (folder == "operators") {
    return name.ends_with(".jsonl");
  }
  if (folder.starts_with("reproducer") || file.parent_path().parent_path().filename() == "operators") {
    // A script that the user has edited is the user's.
    std::error_code absent;
    return name == "inputs.safetensors" ||
           (name == "reproduce.py" &&
            fs::last_write_time(file) <= fs::last_write_time(file.parent_path() / "inputs.safetensors", absent));
  }
  if (folder == "input") {
    return fs::is_fifo(file);
  }
  if (folder == "evidence") {
    return is_of_rank || name.starts_with('.') || name == "stop" || name == "end" || name == "job" ||
           name.substr(hexadecimal) == ".python" || name.substr(hexadecimal) == ".stacks";
  }
  return name == "manifest.json" || name.starts_with(".manifest-") || (is_of_rank && name.ends_with(".jsonl"));
}

// A folder of an earlier check is replaced only if nothing in it can be the user's.
void require_own_contents(const fs::path& folder) {
  const std::string name = folder.filename();
  if (!fs::is_directory(fs::symlink_status(folder)) || name == "private" || name == "downloads" || name == "trial") {
    return;
  }
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (name == "journal") {
      throw base::Error(fmt::format(
          "{} holds the originals of files that a check by Rankwise 0.1 changed and did not put back; each .json file "
          "there names the place of the .file beside it",
          folder.string()));
    }
    if (entry.is_directory() && !entry.is_symlink()) {
      require_own_contents(entry.path());
    } else if (!is_own_file(entry.path())) {
      throw base::Error(fmt::format("the output folder holds other files, such as {}; choose a new or empty folder",
                                    entry.path().string()));
    }
  }
}

}  // namespace

Workspace::Workspace(const fs::path& out) {
  if (!out.empty()) {
    std::error_code failure;
    fs::create_directories(out, failure);
    if (failure) {
      throw base::Error(fmt::format("cannot create the output folder {}: {}", out.string(), failure.message()));
    }
    path_ = fs::canonical(out);
    take_over();
    return;
  }
  const std::string temporary = base::variable("TMPDIR");
  std::string name = fs::path(temporary.empty() ? "/tmp" : temporary) / "rankwise-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) {
    base::throw_errno("cannot create the temporary folder " + name + " (set TMPDIR, or give --out)");
  }
  path_ = fs::canonical(name);
}

Workspace::~Workspace() {
  if (!is_kept()) {
    remove_tree(path_);
  }
}

// The folder of a running check changes while it is read, so a lock on it is looked for first.
void Workspace::take_over() {
  const auto lock = [&](const base::Descriptor& file) {
    if (file && ::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw WorkspaceInUse("another check or run is using the output folder " + path_.string());
    }
  };
  base::Descriptor locked(::open((path_ / kIndex).c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  lock(locked);
  std::set<std::string> owned;
  std::ifstream index(path_ / kIndex);
  for (std::string line; std::getline(index, line);) {
    owned.insert(line);
  }
  std::vector<fs::path> earlier;
  for (const auto& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    if (owned.contains(name)) {
      require_own_contents(entry.path());
      earlier.push_back(entry.path());
    } else if (name != kIndex) {
      throw base::Error(fmt::format("the output folder {} holds other files, such as {}; choose a new or empty folder",
                                    path_.string(), name));
    }
  }
  index_ = locked ? std::move(locked)
                  : base::Descriptor(::open((path_ / kIndex).c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!index_) {
    base::throw_errno("cannot write to the output folder " + path_.string());
  }
  lock(index_);
  std::ranges::for_each(earlier, remove_tree);
  if (::ftruncate(index_.get(), 0) != 0) {
    base::throw_errno("cannot write to the output folder " + path_.string());
  }
}

fs::path Workspace::claim(const std::string& name) {
  if (index_) {
    base::write_all(index_.get(), name + "\n", "cannot write to the output folder " + path_.string());
  }
  remove_tree(path_ / name);
  return path_ / name;
}

}  // namespace rankwise::process
