#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace rankwise::base {

/// A file that appears under its name only when it is whole, and is removed unless it is published. Throws Error.
class AtomicFile {
 public:
  /// A `durable` one survives a power cut once published. Where the file system allows it, it also has no name before
  /// then, so that a killed writer leaves nothing behind.
  explicit AtomicFile(std::filesystem::path file, bool durable = false);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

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

}  // namespace rankwise::base
