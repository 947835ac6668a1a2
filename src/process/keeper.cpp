#include "process/keeper.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>

#include "base/host.hpp"
#include "process/channel.hpp"
#include "process/process_tree.hpp"
#include "process/program.hpp"

namespace rankwise::process {
namespace {

// The keeper never calls exec, and its copies of the client's ends would hide their hang-up, for other servers too.
void close_client_descriptors(const std::vector<int>& kept) {
  for (const int fd : open_descriptors()) {
    const int flags = fcntl(fd, F_GETFD);
    if (std::ranges::count(kept, fd) == 0 && flags >= 0 && (flags & FD_CLOEXEC) != 0) {
      close(fd);
    }
  }
}

[[noreturn]] void exec_server(std::vector<std::string>& argv, const std::map<std::string, std::string>& environment,
                              int socket) {
  setpgid(0, 0);
  leave_keeper();
  for (const auto& [name, value] : environment) {
    setenv(name.c_str(), value.c_str(), 1);
  }
  fcntl(socket, F_SETFD, 0);
  argv.push_back(std::to_string(socket));
  exec_program(std::move(argv));
}

// Returns the server's wait status, or 0 if the lifeline hung up first.
int watch(pid_t server, int lifeline) {
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  const base::Descriptor signals(signalfd(-1, &child_ended, SFD_NONBLOCK));
  std::array<pollfd, 2> watched{{{lifeline, POLLIN, 0}, {signals.get(), POLLIN, 0}}};
  int status = 0;
  while (waitpid(server, &status, WNOHANG) == 0 && watched[0].revents == 0) {
    poll(watched.data(), watched.size(), -1);
    read_some(signals.get());
  }
  return status;
}

}  // namespace

std::vector<int> open_descriptors() {
  std::vector<int> listed;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    listed.push_back(std::stoi(entry.path().filename()));
  }
  std::erase_if(listed, [](int fd) { return fcntl(fd, F_GETFD) < 0; });  // The listing's own.
  return listed;
}

void become_keeper(const std::vector<int>& kept) {
  // A signal meant for the client's whole group must leave someone to clean up.
  setpgid(0, 0);
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  std::signal(SIGCHLD, SIG_DFL);
  close_client_descriptors(kept);
  adopt_orphans();
}

void leave_keeper() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Ignored and blocked signals outlive exec, and the program should not inherit the command's choices.
  for (const int number : {SIGPIPE, SIGXFSZ, SIGINT, SIGTERM}) {
    std::signal(number, SIG_DFL);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

void keep_server(std::vector<std::string> argv, const std::map<std::string, std::string>& environment,
                 KeeperDescriptors descriptors, const std::function<void()>& clean_up) noexcept {
  try {
    redirect_standard_streams(descriptors.output);
    become_keeper({descriptors.lifeline, descriptors.socket});

    const pid_t server = fork();
    if (server < 0) {
      base::throw_errno("cannot fork the server");
    }
    if (server == 0) {
      exec_server(argv, environment, descriptors.socket);
    }
    close(descriptors.socket);
    prctl(PR_SET_NAME, "rank-keeper");  // So that it outlives `killall -9 rankwise`.
    const int status = watch(server, descriptors.lifeline);
    end_descendants();
    base::remove_openmp_registration(server);
    shutdown(descriptors.lifeline, SHUT_WR);
    read_some(descriptors.lifeline);
    clean_up();
    _exit(shell_status(status));
  } catch (const std::exception& error) {
    dprintf(STDERR_FILENO, "%s\n", error.what());
  }
  _exit(kCannotStart);
}

}  // namespace rankwise::process
