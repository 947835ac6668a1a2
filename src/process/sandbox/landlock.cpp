#include "process/sandbox/landlock.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "base/descriptor.hpp"

namespace rankwise::process {
namespace {

// The kernel's interface, which the headers of older systems lack.
constexpr long kCreateRuleset = 444;
constexpr long kAddRule = 445;
constexpr long kRestrictSelf = 446;
constexpr int kAskVersion = 1;
constexpr int kPathBeneath = 1;
constexpr std::uint64_t kWriteFile = 1U << 1U;
constexpr std::uint64_t kRemoveAndMake = 0x1ff0;  // Bits 4 to 12: two kinds of removal and seven of creation.
constexpr std::uint64_t kMoveBetweenFolders = 1U << 13U;
constexpr std::uint64_t kTruncate = 1U << 14U;

struct [[gnu::packed]] PathBeneath {
  std::uint64_t allowed;
  std::int32_t folder;
};

}  // namespace

int landlock_version() { return std::max(0, static_cast<int>(syscall(kCreateRuleset, nullptr, 0, kAskVersion))); }

void forbid_writes_outside(std::vector<std::filesystem::path> writable) {
  const int version = landlock_version();
  const std::uint64_t on_files = kWriteFile | (version >= 3 ? kTruncate : 0);
  const std::uint64_t all = on_files | kRemoveAndMake | (version >= 2 ? kMoveBetweenFolders : 0);
  const base::Descriptor rules(static_cast<int>(syscall(kCreateRuleset, &all, sizeof all, 0)));
  if (!rules) {
    base::throw_errno("this system has no Landlock");
  }
  writable.insert(writable.end(), {"/dev", "/proc", "/sys", "/proc/self/fd/1", "/proc/self/fd/2"});
  for (const std::filesystem::path& path : writable) {
    // Adding a rule fails for a missing path and for a pipe, and neither needs one.
    const base::Descriptor place(open(path.c_str(), O_PATH | O_CLOEXEC));
    std::error_code absent;
    const PathBeneath rule{std::filesystem::is_directory(path, absent) ? all : on_files, place.get()};
    syscall(kAddRule, rules.get(), kPathBeneath, &rule, 0);
  }
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || syscall(kRestrictSelf, rules.get(), 0) != 0) {
    base::throw_errno("cannot apply Landlock");
  }
}

}  // namespace rankwise::process
