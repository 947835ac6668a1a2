#pragma once

#include <optional>
#include <string_view>

// Recognises files that are not logs by their first bytes.
namespace rankwise::failure {

/// A kind of file that is not a log.
struct FileKind {
  std::string_view name;      ///< Such as "a zip archive".
  std::string_view advice{};  ///< How to get at the logs that it may hold. Empty if it holds none.
};

/// The well-known format that begins with these bytes.
std::optional<FileKind> known_format(std::string_view head);

/// Whether these bytes are binary data. Text with some garbage in it is not.
bool is_binary(std::string_view head);

}  // namespace rankwise::failure
