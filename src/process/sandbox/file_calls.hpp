#pragma once

#include <cstdint>
#include <span>

namespace rankwise::process {

/// What a system call does to the file that it names.
enum class FileAction : std::uint8_t {
  kRead,
  kAccess,
  kOpen,
  kChange,            ///< Its size, mode, owner, times or attributes.
  kChangeDescriptor,  ///< The same, through a descriptor that may be open for reading only.
  kCreate,
  kUnlink,
  kRemoveFolder,
  kRename,
  kLink,
  kList,
  kCurrentFolder,
  kBind,
  kConnect,
  kRefuse  ///< It would change what paths mean, or reach a file by no path.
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
  int flags = -1;         ///< The position of its O_, AT_ or RENAME_ flags.
  bool follows = true;    ///< A link in the last component, unless the flags say otherwise.
  const char* name = "";  ///< For kRefuse.
};

/// Every system call of this architecture that names a file, up to kNewestCall.
std::span<const FileCall> file_calls();

/// Those that a program can do without, and whose files cannot be seen in their arguments: it is told that the kernel
/// lacks them, as it is of any call that is newer than the table.
std::span<const long> withheld_calls();
inline constexpr long kNewestCall = 462;

}  // namespace rankwise::process
