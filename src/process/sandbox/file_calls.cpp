#include "process/sandbox/file_calls.hpp"

#include <sys/syscall.h>

namespace rankwise::process {
namespace {

// Calls from 424 on have one number on every architecture, and older headers lack their names.
constexpr long kOpenTree = 428;
constexpr long kMoveMount = 429;
constexpr long kAccessAt2 = 439;
constexpr long kChmodAt2 = 452;

constexpr PathArgument kPath{.path = 0};
constexpr PathArgument kPathAt{.folder = 0, .path = 1};
constexpr PathArgument kDescriptor{.folder = 0};

using enum FileAction;

constexpr auto kFileCalls = std::to_array<FileCall>({
    {SYS_openat, kOpen, kPathAt, {}, 2},
    {SYS_newfstatat, kRead, kPathAt, {}, 3},
    {SYS_statx, kRead, kPathAt, {}, 2},
    {SYS_readlinkat, kRead, kPathAt, {}, -1, false},
    {SYS_getdents64, kList, kDescriptor},
    {SYS_getcwd, kCurrentFolder},
    {SYS_faccessat, kAccess, kPathAt},
    {kAccessAt2, kAccess, kPathAt, {}, 3},
    {SYS_chdir, kRead, kPath},
    {SYS_statfs, kRead, kPath},
    {SYS_execve, kRead, kPath},
    {SYS_execveat, kRead, kPathAt, {}, 4},
    {SYS_inotify_add_watch, kRead, {.path = 1}},
    {SYS_getxattr, kRead, kPath},
    {SYS_listxattr, kRead, kPath},
    {SYS_lgetxattr, kRead, kPath, {}, -1, false},
    {SYS_llistxattr, kRead, kPath, {}, -1, false},
    {SYS_truncate, kChange, kPath},
    {SYS_fchmodat, kChange, kPathAt},
    {kChmodAt2, kChange, kPathAt, {}, 3},
    {SYS_fchownat, kChange, kPathAt, {}, 4},
    {SYS_utimensat, kChange, kPathAt, {}, 3},
    {SYS_setxattr, kChange, kPath},
    {SYS_removexattr, kChange, kPath},
    {SYS_lsetxattr, kChange, kPath, {}, -1, false},
    {SYS_lremovexattr, kChange, kPath, {}, -1, false},
    {SYS_fchmod, kChangeDescriptor, kDescriptor},
    {SYS_fchown, kChangeDescriptor, kDescriptor},
    {SYS_fsetxattr, kChangeDescriptor, kDescriptor},
    {SYS_fremovexattr, kChangeDescriptor, kDescriptor},
    {SYS_mkdirat, kCreate, kPathAt},
    {SYS_mknodat, kCreate, kPathAt},
    {SYS_symlinkat, kCreate, {1, 2}},
    {SYS_unlinkat, kUnlink, kPathAt, {}, 2},
    {SYS_renameat, kRename, kPathAt, {2, 3}},
    {SYS_renameat2, kRename, kPathAt, {2, 3}, 4},
    {SYS_linkat, kLink, kPathAt, {2, 3}, 4},
    {SYS_bind, kBind},
    {SYS_connect, kConnect},
    {.number = SYS_mount, .action = kRefuse, .name = "mount"},
    {.number = SYS_umount2, .action = kRefuse, .name = "umount"},
    {.number = kOpenTree, .action = kRefuse, .name = "open_tree"},
    {.number = kMoveMount, .action = kRefuse, .name = "move_mount"},
    {.number = SYS_chroot, .action = kRefuse, .name = "chroot"},
    {.number = SYS_pivot_root, .action = kRefuse, .name = "pivot_root"},
    {.number = SYS_setns, .action = kRefuse, .name = "setns"},
    {.number = SYS_open_by_handle_at, .action = kRefuse, .name = "open_by_handle_at"},
#ifdef SYS_open
    {SYS_open, kOpen, kPath, {}, 1},
    {SYS_creat, kOpen, kPath},
    {SYS_stat, kRead, kPath},
    {SYS_lstat, kRead, kPath, {}, -1, false},
    {SYS_readlink, kRead, kPath, {}, -1, false},
    {SYS_access, kAccess, kPath},
    {SYS_chmod, kChange, kPath},
    {SYS_chown, kChange, kPath},
    {SYS_lchown, kChange, kPath, {}, -1, false},
    {SYS_utime, kChange, kPath},
    {SYS_utimes, kChange, kPath},
    {SYS_futimesat, kChange, kPathAt},
    {SYS_mkdir, kCreate, kPath},
    {SYS_mknod, kCreate, kPath},
    {SYS_symlink, kCreate, {.path = 1}},
    {SYS_unlink, kUnlink, kPath},
    {SYS_rmdir, kRemoveFolder, kPath},
    {SYS_rename, kRename, kPath, {.path = 1}},
    {SYS_link, kLink, kPath, {.path = 1}},
#endif
});

}  // namespace

std::span<const FileCall> file_calls() { return kFileCalls; }

}  // namespace rankwise::process
