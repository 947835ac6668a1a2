#pragma once

#include <filesystem>

#include "base/descriptor.hpp"

namespace rankwise::process {

/// The folder that holds the runs of one check, or the evidence of one job.
class Workspace {
 public:
  /// With an empty path it is a temporary folder, removed at the end. Otherwise the folder must be new, empty, or hold
  /// only an earlier check, which is replaced. Throws Error if it is not, or another check is using it.
  explicit Workspace(const std::filesystem::path& out);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool is_kept() const { return kept_; }

  /// Records that the check owns the entry `name`, empties it, and returns its path.
  std::filesystem::path claim(const std::string& name);

 private:
  void take_over();

  std::filesystem::path path_;
  bool kept_;
  base::Descriptor index_;
};

}  // namespace rankwise::process
