#include "process/supervisor.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "base/clock.hpp"
#include "base/host.hpp"
#include "base/proc.hpp"
#include "base/wait_status.hpp"
#include "process/child.hpp"
#include "process/process_tree.hpp"
#include "process/rank_environment.hpp"

namespace rankwise::process {
namespace {

using Kind = SupervisorEvent::Kind;

// The limit on open descriptors before this process first raised it.
const rlimit& original_descriptor_limit() {
  static const rlimit kLimit = [] {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    return limit;
  }();
  return kLimit;
}

// A rank costs its client both ends of two pipes, and two logs.
bool needs_many_descriptors(const Job& job) {
  return (rlim_t{6} * job.processes()) + 64 > original_descriptor_limit().rlim_cur;
}

class Supervisor {
 public:
  // Blocks every signal, so that the supervisor survives one that kills its client and can clean up.
  Supervisor(const Job& job, const std::vector<base::Descriptor>& descriptors)
      : job_(job), descriptors_(descriptors), control_(descriptors.front().get()) {
    setpgid(0, 0);
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &parent_mask_);
    const struct sigaction by_default = {};
    sigaction(SIGCHLD, &by_default, &parent_child_action_);
    prctl(PR_GET_NAME, parent_name_.data());
    prctl(PR_SET_NAME, "rank-supervisor");  // So that `killall -9 rankwise` spares the supervisor.
  }

  // Returns the rank's number in a rank.
  std::optional<int> start_ranks(bool executes_command) {
    if (job_.sandbox) {
      enter_sandbox(*job_.sandbox);
    }
    adopt_orphans();
    const Rendezvous rendezvous = plan_rendezvous();
    send_event(control_, {.kind = Kind::kReady, .value = getpid()});
    for (int rank = 0; rank < job_.processes(); ++rank) {
      if (running_.emplace_back(base::fork_child()) == 0) {
        become_rank(rank, rendezvous, executes_command);
        return rank;
      }
      send_event(control_, {.kind = Kind::kStarted, .rank = rank, .value = running_.back()});
    }
    // A copy of a pipe or of the client's sockets in this process would hide the hang-up of their real owners.
    for (const int fd : base::open_descriptors()) {
      if (fd > STDERR_FILENO && fd != control_) {
        close(fd);
      }
    }
    return std::nullopt;
  }

  // Returns when the client hangs up.
  void serve() {
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    const base::Descriptor signals(signalfd(-1, &child_ended, SFD_NONBLOCK));
    std::array<pollfd, 2> watched{{{control_, POLLIN, 0}, {signals.get(), POLLIN, 0}}};
    while (true) {
      poll(watched.data(), watched.size(), -1);
      base::read_some(signals.get());
      reap();
      if (int signal = 0; watched[0].revents != 0) {
        if (recv(control_, &signal, sizeof signal, 0) != sizeof signal) {
          return;
        }
        signal_ranks(signal);
      }
    }
  }

  void await_exits() {
    const double deadline = base::unix_seconds() + job_.exit_seconds;
    for (; std::ranges::max(running_) > 0 && base::unix_seconds() < deadline; reap()) {
      usleep(1000);
    }
  }

  void signal_ranks(int signal) const {
    for (const pid_t pid : running_) {
      // A rank that has only just been forked has no process group of its own yet.
      if (pid > 0 && kill(-pid, signal) != 0) {
        kill(pid, signal);
      }
    }
  }

 private:
  void become_rank(int rank, const Rendezvous& rendezvous, bool executes_command) const {
    setsid();  // A rank that signals its own process group must not hit its peers.
    const int first_pipe = 1 + (rank * job_.pipes_per_rank());
    set_up_child(descriptors_[first_pipe].get(), descriptors_[first_pipe + job_.pipes_per_rank() - 1].get());
    if (needs_many_descriptors(job_)) {
      setrlimit(RLIMIT_NOFILE, &original_descriptor_limit());
    }
    set_rank_environment(job_, rendezvous, rank);
    prctl(PR_SET_NAME, parent_name_.data());
    sigaction(SIGCHLD, &parent_child_action_, nullptr);
    sigprocmask(SIG_SETMASK, &parent_mask_, nullptr);
    if (executes_command) {
      const int error = exec_with_default_signals(job_.command);
      send_event(control_, {.kind = Kind::kFailed},
                 fmt::format("cannot start {} as rank {}: {}{}", job_.command.at(0), rank,
                             std::generic_category().message(error),
                             error == ENOENT ? " (its interpreter or its loader is missing)" : ""));
      _exit(kCannotStart);
    }
  }

  void reap() {
    int status = 0;
    rusage usage{};
    for (pid_t pid = 0; (pid = wait4(-1, &status, WNOHANG, &usage)) > 0;) {
      base::remove_openmp_registration(pid);
      if (const auto found = std::ranges::find(running_, pid); found != running_.end()) {
        *found = -1;
        send_event(control_, {Kind::kEnded, static_cast<int>(found - running_.begin()), status, base::unix_seconds(),
                              std::int64_t{usage.ru_maxrss} * 1024});
      }
    }
  }

  const Job& job_;
  const std::vector<base::Descriptor>& descriptors_;
  int control_;
  std::vector<pid_t> running_;
  sigset_t parent_mask_{};
  struct sigaction parent_child_action_ = {};
  std::array<char, 16> parent_name_{};
};

}  // namespace

void send_event(int control, const SupervisorEvent& event, std::string_view text) {
  const std::string packet =
      std::string(reinterpret_cast<const char*>(&event), sizeof event).append(text.substr(0, 32768));
  send(control, packet.data(), packet.size(), MSG_NOSIGNAL);
}

void allow_descriptors_for(const Job& job) {
  if (needs_many_descriptors(job)) {
    const rlimit raised{original_descriptor_limit().rlim_max, original_descriptor_limit().rlim_max};
    setrlimit(RLIMIT_NOFILE, &raised);
  }
}

int supervise(const Job& job, std::vector<base::Descriptor> descriptors, bool executes_command,
              const std::function<void()>& clean_up) noexcept {
  Supervisor supervisor(job, descriptors);
  int status = 0;
  try {
    if (const std::optional<int> rank = supervisor.start_ranks(executes_command)) {
      descriptors.clear();
      return *rank;
    }
    supervisor.serve();
    supervisor.await_exits();
  } catch (const std::exception& error) {
    send_event(descriptors.front().get(), {.kind = Kind::kFailed}, error.what());
    status = kCannotStart;
  }
  supervisor.signal_ranks(SIGKILL);
  end_descendants();
  remove_tree(job.temporary);
  if (clean_up) {
    clean_up();
  }
  _exit(status);
}

}  // namespace rankwise::process
