#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace rankwise::process {

/// Makes orphaned descendants children of the caller, so that none escapes by a double fork or setsid.
void adopt_orphans();

/// Kills and reaps all descendants of a caller that adopts orphans. `reaped` gets each pid and wait status.
void end_descendants(const std::function<void(pid_t, int)>& reaped = {});

/// Processor time of each of the caller's descendants, with that of its reaped children. The caller's own are under 0.
std::map<pid_t, clock_t> descendant_ticks();

/// Every process on the host.
std::map<pid_t, std::vector<pid_t>> children_by_parent();

/// Waits for a child, removes what OpenMP has left of it, and returns its wait status.
int wait_for(pid_t child) noexcept;

/// The status as a shell reports it: the exit code, or 128 plus the signal.
int shell_status(int wait_status);

/// Ends the calling process in the way that its child ended, so that its own parent sees no difference.
[[noreturn]] void end_like(int wait_status);

/// Calls `trial` in a throw-away child. Returns what it threw, or how the child ended if that was not with status 0.
std::optional<std::string> failure_in_child(const std::function<void()>& trial);

/// Points standard input at /dev/null, and standard output and error at `output`.
void redirect_standard_streams(int output);

}  // namespace rankwise::process
