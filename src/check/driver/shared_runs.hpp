#pragma once

#include "check/driver/runner.hpp"

namespace rankwise::check {

/// The runs of the reference that the layouts of one check share. A run that takes data from the ranks is not shared.
class SharedRuns {
 public:
  explicit SharedRuns(process::Workspace& workspace) : workspace_(workspace) {}
  ~SharedRuns();
  SharedRuns(const SharedRuns&) = delete;
  SharedRuns& operator=(const SharedRuns&) = delete;

  /// Calls `record`, which records into the folder `name`, unless it has been called for an equal `key` and `name`.
  /// Then that recording is put back there.
  Recording recording(const std::string& name, const std::string& key, const std::function<Recording()>& record);

 private:
  process::Workspace& workspace_;
  std::map<std::pair<std::string, std::string>, std::pair<std::filesystem::path, Recording>> recordings_;
};

}  // namespace rankwise::check
