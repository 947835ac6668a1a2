#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace rankwise {

/// A file that appears under its name only when it is whole, and is removed unless it is published. Throws Error.
class Draft {
 public:
  /// A `durable` one survives a power cut once published. Where the file system allows it, it also has no name before
  /// then, so that a killed writer leaves nothing behind.
  explicit Draft(std::filesystem::path file, bool durable = false);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  void append(std::string_view bytes) const;
  void publish();

 private:
  std::filesystem::path file_;
  std::filesystem::path folder_;
  std::filesystem::path temporary_;
  std::string what_;
  bool durable_;
  bool named_ = false;
  int fd_ = -1;
};

}  // namespace rankwise
