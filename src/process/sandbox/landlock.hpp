#pragma once

#include <filesystem>
#include <vector>

// Forbidding writes through the kernel's Landlock module, which needs no privileges.
namespace rankwise::process {

/// The kernel's version of Landlock, or 0 if it has none. Version 1 forbids every move between folders, and only from
/// version 3 on can `truncate` be forbidden. No version covers modes, owners and times.
int landlock_version();

/// Makes the kernel refuse every write by the caller and its descendants, except below `writable`, to devices, and to
/// the caller's standard output and error. Throws Error if it cannot.
void forbid_writes_outside(std::vector<std::filesystem::path> writable);

}  // namespace rankwise::process
