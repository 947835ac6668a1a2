#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/descriptor.hpp"

namespace rankwise::tensor {

/// Bytes that tensors lie in: a file, or something that can be unpacked into one. It holds no descriptor of a named
/// file, because a checkpoint may have more files than a process may open.
struct Container {
  std::string name;  ///< For messages.
  std::int64_t size = 0;
  std::function<base::Descriptor()> open;

  /// Fills `out` from `fd`, which `open` gave, or throws an Error that names the file. Thread-safe.
  void read(const base::Descriptor& fd, std::int64_t offset, size_t count, void* out) const;

  /// Up to `most` bytes from `offset` on.
  [[nodiscard]] std::string text(std::int64_t offset, std::int64_t most) const;
};

using SharedContainer = std::shared_ptr<const Container>;

/// Throws Error unless `path` is a readable, regular file. Opening it later throws if it has changed since.
SharedContainer file_container(const std::filesystem::path& path);

/// Takes over a file that has no name.
SharedContainer descriptor_container(base::Descriptor fd, const std::string& name);

/// An empty, unlinked file in TMPDIR. Throws Error unless `size` bytes are free there.
base::Descriptor temporary_file(std::int64_t size);

/// `name`, which came from a file, as a path below `folder`. Throws Error if it is absolute or holds "..". Links are
/// followed, because a Hugging Face cache consists of them.
std::filesystem::path path_below(const std::filesystem::path& folder, const std::string& name);

/// A name from a file, shortened, quoted and with control characters escaped.
std::string in_quotes(std::string_view name);

}  // namespace rankwise::tensor
