#include "check/driver/shared_runs.hpp"

#include <fmt/format.h>

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

// Leaves out the files that the program wrote.
void link_trace(const fs::path& from, const fs::path& to) {
  fs::create_directory(to);
  for (const auto& entry : fs::directory_iterator(from)) {
    const fs::path name = entry.path().filename();
    if (name == "tensors" || name == "logs" || entry.is_regular_file()) {
      fs::copy(entry.path(), to / name, fs::copy_options::recursive | fs::copy_options::create_hard_links);
    }
  }
}

}  // namespace

SharedRuns::~SharedRuns() {
  for (const auto& [key, kept] : recordings_) {
    process::remove_tree(kept.first);
  }
}

Recording SharedRuns::recording(const std::string& name, const std::string& key,
                                const std::function<Recording()>& record) {
  if (const auto found = recordings_.find({name, key}); found != recordings_.end()) {
    link_trace(found->second.first, workspace_.claim(name));
    return found->second.second;
  }
  Recording recording = record();
  const fs::path copy = workspace_.claim(fmt::format("shared-{}", recordings_.size()));
  link_trace(workspace_.path() / name, copy);
  recordings_[{name, key}] = {copy, recording};
  return recording;
}

}  // namespace rankwise::check
