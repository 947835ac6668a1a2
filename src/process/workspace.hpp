#pragma once

#include <filesystem>
#include <string>

#include "base/descriptor.hpp"
#include "base/error.hpp"

namespace rankwise::process {

struct WorkspaceInUse : base::Error {
  using Error::Error;
};

/// The folder that holds the runs of one check, or the evidence of one job.
class Workspace {
 public:
  /// An empty `out` gives a temporary folder, which the destructor removes. Otherwise `out` must be new, empty, or hold
  /// only the output of an earlier check, which is replaced. Throws Error if it holds anything else, or WorkspaceInUse.
  explicit Workspace(const std::filesystem::path& out);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool is_kept() const { return static_cast<bool>(index_); }

  /// Records that the check owns the entry `name`, empties it, and returns its path.
  std::filesystem::path claim(const std::string& name);

 private:
  void take_over();

  std::filesystem::path path_;
  base::Descriptor index_;  // Open only for a folder that is kept.
};

}  // namespace rankwise::process
