#pragma once

#include <sys/types.h>

#include <map>
#include <vector>

// The processes below a rank or a supervisor.
namespace rankwise::process {

/// Makes orphaned descendants children of the caller, so that none escapes by a double fork or setsid.
void adopt_orphans();

/// Kills and reaps all descendants of a caller that adopts orphans.
void end_descendants();

/// The children of every process on the host.
using Children = std::map<pid_t, std::vector<pid_t>>;
Children children_by_parent();

/// `pid` and all its descendants.
std::vector<pid_t> process_tree(pid_t pid, const Children& children);

/// Whether the process is a shell, or a similar program that only starts another and waits for it.
bool is_wrapper(pid_t pid);

/// `pid`, and its descendants that have only wrappers between them and `pid`.
std::vector<pid_t> wrapped_processes(pid_t pid, const Children& children);

/// The process that does a rank's work: of the wrapped processes that wrap no other, the one with the most memory.
pid_t working_process(pid_t pid, const Children& children);

}  // namespace rankwise::process
