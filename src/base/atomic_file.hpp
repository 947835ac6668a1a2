#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace rankwise::base {

/// A file that gets its name only when it is complete, and is removed unless it is published. Throws Error.
class AtomicFile {
 public:
  /// A `durable` file survives a power cut once published. Where the file system allows, it also has no temporary name,
  /// so that a killed writer leaves nothing behind.
  explicit AtomicFile(std::filesystem::path file, bool durable = false);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void append(std::string_view bytes) const;
  void publish();

  /// Whether `name` is that of the temporary file of some AtomicFile.
  static bool is_temporary(std::string_view name) { return name.size() == 37 && name.ends_with(".tmp"); }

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
