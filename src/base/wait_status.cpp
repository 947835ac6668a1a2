#include "base/wait_status.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "base/error.hpp"
#include "base/host.hpp"

namespace rankwise::base {

pid_t fork_child() {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) {
    throw_errno("cannot fork");
  }
  return child;
}

int wait_for(pid_t child) noexcept {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  remove_openmp_registration(child);
  return status;
}

int shell_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? kShellSignalBase + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

void end_like(int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    prctl(PR_SET_DUMPABLE, 0);  // This process's core file would replace the program's.
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, WTERMSIG(wait_status));
    std::signal(WTERMSIG(wait_status), SIG_DFL);
    std::raise(WTERMSIG(wait_status));
    sigprocmask(SIG_UNBLOCK, &set, nullptr);
  }
  _exit(shell_status(wait_status));
}

}  // namespace rankwise::base
