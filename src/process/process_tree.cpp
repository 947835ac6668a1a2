#include "process/process_tree.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/proc.hpp"

namespace rankwise::process {
namespace {

// Returns whether any child is left.
bool reap_ended() {
  pid_t pid = 0;
  while ((pid = waitpid(-1, nullptr, WNOHANG | __WALL)) > 0) {
    base::remove_openmp_registration(pid);
  }
  return pid == 0;
}

std::vector<pid_t> descendants_through(pid_t pid, const Children& children, bool (*is_followed)(pid_t)) {
  std::vector<pid_t> processes{pid};
  for (size_t i = 0; i < processes.size(); ++i) {
    if (const auto found = children.find(processes[i]); found != children.end() && is_followed(processes[i])) {
      processes.insert(processes.end(), found->second.begin(), found->second.end());
    }
  }
  return processes;
}

}  // namespace

void adopt_orphans() {
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
    base::throw_errno("cannot become a child subreaper");
  }
}

void end_descendants() {
  // One generation at a time: only the pid of an unreaped child is sure not to have been reused.
  while (reap_ended()) {
    Children children = children_by_parent();
    if (std::ranges::count_if(children[getpid()], [](pid_t child) { return kill(child, SIGKILL) == 0; }) == 0) {
      return;  // The remaining children run as another user, and might never exit.
    }
    usleep(2000);
  }
}

// /proc/PID/task/TID/children would be cheaper, but not every kernel is built with it.
Children children_by_parent() {
  Children children;
  for (const base::ProcStat& process : base::all_processes()) {
    children[process.parent].push_back(process.id);
  }
  return children;
}

std::vector<pid_t> process_tree(pid_t pid, const Children& children) {
  return descendants_through(pid, children, [](pid_t) { return true; });
}

bool is_wrapper(pid_t pid) {
  constexpr std::array kWrappers{"sh", "bash", "dash", "zsh", "ksh", "busybox", "timeout", "time", "uv"};
  return std::ranges::count(kWrappers, base::executable_of(pid)) > 0;
}

std::vector<pid_t> wrapped_processes(pid_t pid, const Children& children) {
  return descendants_through(pid, children, is_wrapper);
}

pid_t working_process(pid_t pid, const Children& children) {
  return std::ranges::max(wrapped_processes(pid, children), {}, [&](pid_t process) {
    return std::pair(!children.contains(process) || !is_wrapper(process), base::status_of(process).peak_memory);
  });
}

}  // namespace rankwise::process
