#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "base/descriptor.hpp"

namespace rankwise::tensor {

/// A file that holds tensors, or a zip member that can be unpacked into one. A named file is reopened on demand,
/// because a checkpoint may have more files than a process may keep open.
struct InputFile {
  std::string name;  ///< For error messages.
  std::int64_t size = 0;
  std::function<base::Descriptor()> open;

  /// Reads exactly `count` bytes from `fd`, a result of `open`, or throws an Error that names the file. Thread-safe.
  void read(const base::Descriptor& fd, std::int64_t offset, size_t count, void* out) const;

  /// Up to `limit` bytes from `offset` on.
  [[nodiscard]] std::string read_string(std::int64_t offset, std::int64_t limit) const;
};

using SharedFile = std::shared_ptr<const InputFile>;

/// Throws Error unless `path` is a readable, regular file. The result's `open` throws if the file has changed since.
SharedFile input_file(const std::filesystem::path& path);

/// Takes ownership of an unlinked file.
SharedFile input_file(base::Descriptor fd, const std::string& name);

/// Opens `path` for reading and fills in `status`. Throws Error unless it is a regular file.
base::Descriptor open_regular(const std::filesystem::path& path, struct stat& status);

/// Reads `count` bytes, or fewer at the end of the file, and returns how many. Errors name the file as `name`.
size_t read_up_to(const base::Descriptor& fd, std::int64_t offset, size_t count, void* out, const std::string& name);

/// An empty, unlinked file in TMPDIR. Throws Error unless `size` bytes are free there.
base::Descriptor temporary_file(std::int64_t size);

}  // namespace rankwise::tensor
