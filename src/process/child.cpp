#include "process/child.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "base/descriptor.hpp"
#include "base/host.hpp"
#include "base/wait_status.hpp"
#include "process/interrupt.hpp"
#include "process/sandbox/tracer.hpp"

namespace rankwise::process {

void set_up_child(int output, int errors) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(output, STDOUT_FILENO);
  dup2(errors, STDERR_FILENO);
}

int exec_program(std::vector<std::string> command) {
  std::vector<char*> pointers(command.size() + 1);
  std::ranges::transform(command, pointers.begin(), [](std::string& word) { return word.data(); });
  execvp(pointers[0], pointers.data());
  return errno;
}

int exec_with_default_signals(std::vector<std::string> command) {
  for (const int signal : {SIGPIPE, SIGXFSZ, SIGINT, SIGTERM, SIGCHLD}) {
    std::signal(signal, SIG_DFL);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  return exec_program(std::move(command));
}

pid_t start_child(const std::vector<std::string>& command, const ChildOptions& options) {
  if (const pid_t child = base::fork_child(); child != 0) {
    return child;
  }
  set_up_child(options.output, options.errors);
  try {
    if (options.prepare) {
      options.prepare();
    }
    errno = exec_program(command);
    base::throw_errno("cannot start " + command[0]);
  } catch (const std::exception& failure) {
    dprintf(STDERR_FILENO, "rankwise: %s\n", failure.what());
  }
  _exit(kCannotStart);
}

int run_child(const std::vector<std::string>& command, int output, const std::function<void()>& prepare) {
  const pid_t child = start_child(command, {.output = output, .prepare = prepare});
  catch_interrupts();
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (interrupts_received() > 0) {
      end_traced_or_kill(child);
      base::wait_for(child);
      throw_if_interrupted();
    }
    usleep(20000);
  }
  base::remove_openmp_registration(child);
  return status;
}

std::string output_of(const std::vector<std::string>& command) {
  base::Channel pipe = base::make_pipe();
  const pid_t child = start_child(command, {.output = pipe.child.get()});
  pipe.child.reset();
  std::string text;
  for (std::string bytes; !(bytes = base::read_some(pipe.parent.get())).empty();) {
    text += bytes;
  }
  if (base::wait_for(child) != 0) {
    throw base::Error(command[0] + " failed");
  }
  return text;
}

}  // namespace rankwise::process
