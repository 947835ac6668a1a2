#include "check/journal.hpp"

#include <cstdio>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

namespace rankwise {
namespace {

namespace fs = std::filesystem;

struct Entry {
  std::string was;
  fs::path content;
};

void put_back(const fs::path& path, const Entry& entry) {
  if (entry.was == "folder") {
    fs::create_directories(path);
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
  std::map<fs::path, Entry> entries;
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() != ".json") {
      continue;
    }
    // An entry is written before the change, so one that is cut short stands for no change.
    if (const auto entry = nlohmann::json::parse(std::ifstream(file.path()), nullptr, false); entry.is_object()) {
      entries[entry.value("path", "")] = {entry.value("was", ""), fs::path(file.path()).replace_extension(".file")};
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

Journal::Journal(fs::path folder) : folder_(std::move(folder)) { fs::create_directories(folder_); }

Journal::~Journal() {
  try {
    roll_back(folder_);
  } catch (const std::exception& failure) {
    std::fputs("rankwise: cannot restore a file that the program changed: ", stderr);
    std::fputs(failure.what(), stderr);
    std::fputs("\n", stderr);
  }
}

}  // namespace rankwise
