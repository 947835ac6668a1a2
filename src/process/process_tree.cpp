#include "process/process_tree.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/times.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <map>
#include <sstream>
#include <thread>
#include <vector>

#include "base/host.hpp"
#include "process/channel.hpp"

namespace rankwise::process {
namespace {

struct Process {
  pid_t pid = 0;
  clock_t ticks = 0;  // Its own and those of the children it has reaped.
};

// /proc/PID/task/TID/children would be cheaper, but not every kernel is built with it.
std::map<pid_t, std::vector<Process>> processes_by_parent() {
  constexpr int kFieldsBetweenParentAndTimes = 9;
  std::map<pid_t, std::vector<Process>> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) {
      continue;
    }
    const base::Descriptor file(open((entry.path() / "stat").c_str(), O_RDONLY | O_CLOEXEC));
    const std::string line = read_some(file.get());
    // The command's name may itself hold spaces and parentheses.
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    std::string skipped;
    pid_t parent = 0;
    fields >> skipped >> parent;
    for (int i = 0; i < kFieldsBetweenParentAndTimes; ++i) {
      fields >> skipped;
    }
    clock_t user = 0;
    clock_t system = 0;
    clock_t reaped_user = 0;
    clock_t reaped_system = 0;
    if (fields >> user >> system >> reaped_user >> reaped_system) {
      children[parent].push_back({std::stoi(name), user + system + reaped_user + reaped_system});
    }
  }
  return children;
}

// Returns whether any child is left.
bool reap_ended(const std::function<void(pid_t, int)>& reaped) {
  while (true) {
    int status = 0;
    const pid_t pid = waitpid(-1, &status, WNOHANG | __WALL);
    if (pid <= 0) {
      return pid == 0;
    }
    base::remove_openmp_registration(pid);
    if (reaped) {
      reaped(pid, status);
    }
  }
}

}  // namespace

void adopt_orphans() {
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
    base::throw_errno("cannot become a child subreaper");
  }
}

void end_descendants(const std::function<void(pid_t, int)>& reaped) {
  // One generation at a time: only the pid of an unreaped child of ours is sure not to have been reused.
  while (reap_ended(reaped)) {
    auto processes = processes_by_parent();
    bool any_killed = false;
    for (const Process& child : processes[getpid()]) {
      any_killed |= kill(child.pid, SIGKILL) == 0;
    }
    if (!any_killed) {
      return;  // What is left runs as another user, and waiting for it could take for ever.
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

std::map<pid_t, clock_t> descendant_ticks() {
  tms own{};
  times(&own);
  std::map<pid_t, clock_t> ticks{{0, own.tms_cutime + own.tms_cstime}};
  auto processes = processes_by_parent();
  std::vector<pid_t> pending{getpid()};
  while (!pending.empty()) {
    const std::vector<Process> children = std::exchange(processes[pending.back()], {});
    pending.pop_back();
    for (const Process& child : children) {
      ticks[child.pid] = child.ticks;
      pending.push_back(child.pid);
    }
  }
  return ticks;
}

std::map<pid_t, std::vector<pid_t>> children_by_parent() {
  std::map<pid_t, std::vector<pid_t>> pids;
  for (const auto& [parent, children] : processes_by_parent()) {
    for (const Process& child : children) {
      pids[parent].push_back(child.pid);
    }
  }
  return pids;
}

int wait_for(pid_t child) noexcept {
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  base::remove_openmp_registration(child);
  return status;
}

int shell_status(int wait_status) {
  constexpr int kSignalBase = 128;
  return WIFSIGNALED(wait_status) ? kSignalBase + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

void end_like(int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    prctl(PR_SET_DUMPABLE, 0);  // This process's core would replace the program's.
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, WTERMSIG(wait_status));
    std::signal(WTERMSIG(wait_status), SIG_DFL);
    std::raise(WTERMSIG(wait_status));
    sigprocmask(SIG_UNBLOCK, &set, nullptr);
  }
  _exit(shell_status(wait_status));
}

std::optional<std::string> failure_in_child(const std::function<void()>& trial) {
  Channel pipe = make_pipe();
  const pid_t child = fork();
  if (child < 0) {
    base::throw_errno("cannot fork");
  }
  if (child == 0) {
    try {
      trial();
      _exit(0);
    } catch (const std::exception& error) {
      dprintf(pipe.theirs.get(), "%s", error.what());
      _exit(1);
    }
  }
  pipe.theirs.reset();
  std::string reason = read_some(pipe.ours.get());
  const int status = wait_for(child);
  if (!reason.empty()) {
    return reason;
  }
  if (status != 0) {
    return "the trial process ended with status " + std::to_string(shell_status(status));
  }
  return std::nullopt;
}

void redirect_standard_streams(int output) {
  if (dup2(output, STDOUT_FILENO) < 0 || dup2(output, STDERR_FILENO) < 0) {
    base::throw_errno("cannot redirect standard output");
  }
  close(STDIN_FILENO);
  if (open("/dev/null", O_RDONLY) != STDIN_FILENO) {
    base::throw_errno("cannot open /dev/null");
  }
}

}  // namespace rankwise::process
