#include "check/journal.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdio>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

namespace rankwise {
namespace {

namespace fs = std::filesystem;

struct Record {
  std::string was;
  fs::path content;
  int mode = 0;
};

void put_back(const fs::path& path, const Record& entry) {
  if (entry.was == "folder" && !fs::is_directory(path)) {
    fs::create_directories(path);
    fs::permissions(path, static_cast<fs::perms>(entry.mode));
  } else if (entry.was == "file" && fs::is_symlink(entry.content)) {
    fs::remove(path);
    fs::copy_symlink(entry.content, path);
  } else if (entry.was == "file") {
    fs::create_directories(path.parent_path());
    fs::copy_file(entry.content, path, fs::copy_options::overwrite_existing);
    fs::last_write_time(path, fs::last_write_time(entry.content));
  }
}

void roll_back(const fs::path& folder) {
  std::map<fs::path, Record> entries;
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() != ".json") {
      continue;
    }
    // An entry is written before the change, so one that is cut short stands for no change.
    if (const auto entry = nlohmann::json::parse(std::ifstream(file.path()), nullptr, false); entry.is_object()) {
      entries[entry.value("path", "")] = {entry.value("was", ""), fs::path(file.path()).replace_extension(".file"),
                                          entry.value("mode", 0)};
    }
  }
  for (const auto& [path, entry] : entries | std::views::reverse) {
    if (entry.was == "nothing") {
      fs::remove_all(path);
    }
  }
  for (const auto& [path, entry] : entries) {
    put_back(path, entry);
  }
  fs::remove_all(folder);
}

}  // namespace

FileTimes file_times(const fs::path& folder, const fs::path& ignored) {
  constexpr size_t kMostFiles = 20000;
  FileTimes times;
  std::error_code failure;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, failure);
  for (; !failure && entry != fs::end(entry) && times.size() < kMostFiles; entry.increment(failure)) {
    const std::string name = entry->path().filename();
    std::error_code vanished;
    if (name.starts_with('.') || name == "__pycache__" || entry->path() == ignored) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file(vanished)) {
      times[entry->path()] = entry->last_write_time(vanished);
    }
  }
  return times;
}

std::optional<fs::path> first_change(const FileTimes& before, const FileTimes& after) {
  for (const auto& [path, time] : after) {
    if (const auto found = before.find(path); found == before.end() || found->second != time) {
      return path;
    }
  }
  for (const auto& [path, time] : before) {
    if (!after.contains(path) && !fs::exists(path)) {
      return path;
    }
  }
  return std::nullopt;
}

Journal::Journal(fs::path folder) : folder_(std::move(folder)) {
  fs::create_directories(folder_);
  lock_ = Descriptor(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_ || ::flock(lock_.get(), LOCK_SH) != 0) {
    throw_errno("cannot lock " + folder_.string());
  }
}

Journal::~Journal() {
  // Letting go first, so that of two owners who end together one is sure to find itself alone.
  ::flock(lock_.get(), LOCK_UN);
  std::error_code ignored;
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 || !fs::exists(folder_, ignored)) {
    return;
  }
  try {
    roll_back(folder_);
  } catch (const std::exception& failure) {
    std::fputs("rankwise: cannot restore a file that the program changed: ", stderr);
    std::fputs(failure.what(), stderr);
    std::fputs("\n", stderr);
  }
}

}  // namespace rankwise
