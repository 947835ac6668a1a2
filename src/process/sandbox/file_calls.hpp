#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace rankwise::process {

/// What a system call does to the file that it names.
enum class FileAction : std::uint8_t {
  kRead,
  kAccess,
  kOpen,
  kChange,            ///< Changes the file's size, mode, owner, times or attributes.
  kChangeDescriptor,  ///< As kChange, through a descriptor that may be open for reading only.
  kCreate,
  kUnlink,
  kRemoveFolder,
  kRename,
  kLink,
  kList,
  kCurrentFolder,
  kBind,
  kConnect,
  kRefuse  ///< The call would change what paths mean, or reach a file without a path.
};

/// The positions of a path among a call's arguments, and of the descriptor that it is relative to. -1 is none.
struct PathArgument {
  int folder = -1;
  int path = -1;
};

struct FileCall {
  long number = 0;
  FileAction action = FileAction::kRead;
  PathArgument first{};
  PathArgument second{};  ///< The new name, for kRename and kLink.
  int flags = -1;         ///< The position of the O_, AT_ or RENAME_ flags.
  bool follows = true;    ///< Follows a link in the last component, unless the flags say otherwise.
  const char* name = "";  ///< For kRefuse.
};

/// Every system call of this architecture that names a file, up to kNewestCall.
std::span<const FileCall> file_calls();

/// The calls whose arguments do not show their files, and that a program can do without. They fail with ENOSYS, as does
/// every call that is newer than the table.
inline constexpr std::array kWithheldCalls{425L, 437L};  // io_uring_setup and openat2, on every architecture.
inline constexpr long kNewestCall = 462;

}  // namespace rankwise::process
