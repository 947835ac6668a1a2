#pragma once

#include <filesystem>

namespace rankwise {

/// Owns the folder in which a run without a sandbox sets aside the files that it is about to change.
/// python/rankwise/_hooks/journal.py is the other end.
class Journal {
 public:
  explicit Journal(std::filesystem::path folder);
  /// Puts the files back, also when the run was interrupted.
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

 private:
  std::filesystem::path folder_;
};

}  // namespace rankwise
