#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "tensor/descriptor.hpp"

namespace rankwise {

/// Owns the folder in which a run without a sandbox sets aside the files that it is about to change.
/// python/rankwise/_journal.py is the other end.
class Journal {
 public:
  explicit Journal(std::filesystem::path folder);
  /// Puts the files back, also when the run was interrupted. Of several processes that own one folder, the last does.
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

 private:
  std::filesystem::path folder_;
  Descriptor lock_;
};

using FileTimes = std::map<std::filesystem::path, std::filesystem::file_time_type>;

/// When the files below `folder` were written, except hidden ones and those below `ignored`. Stops at many thousands.
FileTimes file_times(const std::filesystem::path& folder, const std::filesystem::path& ignored);

/// A file that is new, gone or has been written since `before`.
std::optional<std::filesystem::path> first_change(const FileTimes& before, const FileTimes& after);

}  // namespace rankwise
