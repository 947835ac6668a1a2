#include "process/fork_server.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <csignal>
#include <cstdio>

#include "base/clock.hpp"
#include "base/wait_status.hpp"
#include "process/child.hpp"
#include "process/interrupt.hpp"
#include "process/output_relay.hpp"
#include "process/process_tree.hpp"
#include "process/supervisor.hpp"

namespace rankwise::process {
namespace {

constexpr int kServerPollMilliseconds = 100;
// A server exits by itself when its client has gone, once the supervisor of its last job has cleaned up.
constexpr int kServerExitSeconds = 2;

[[noreturn]] void exec_server(std::vector<std::string> command, int socket) {
  close(STDIN_FILENO);
  open("/dev/null", O_RDONLY);
  fcntl(socket, F_SETFD, 0);
  command.push_back(std::to_string(socket));
  const int error = exec_with_default_signals(command);
  dprintf(STDERR_FILENO, "cannot start %s: %s\n", command[0].c_str(), std::generic_category().message(error).c_str());
  _exit(kCannotStart);
}

}  // namespace

ForkServer::ForkServer(std::vector<std::string> command, const Environment& environment,
                       const std::function<void()>& clean_up)
    : ForkServer(command.at(0), [&](int socket) { exec_server(std::move(command), socket); }, environment, clean_up) {}

ForkServer::ForkServer(std::string name, const std::function<void(int socket)>& serve, const Environment& environment,
                       const std::function<void()>& clean_up)
    : name_(std::move(name)),
      socket_(base::make_socket_pair(SOCK_STREAM)),
      server_({.merges_output = true}, [&](std::vector<base::Descriptor>& descriptors, RankGroup& group) noexcept {
        if (const pid_t child = group.fork_supervisor(); child != 0) {
          return child;
        }
        socket_.parent.reset();
        supervise({.ranks = 0, .environment = environment, .merges_output = true, .exit_seconds = kServerExitSeconds},
                  std::move(descriptors), false, clean_up);
        serve(socket_.child.get());
        _exit(kCannotStart);
      }) {
  socket_.child.reset();
}

ForkServer::~ForkServer() {
  shutdown(socket_.parent.get(), SHUT_RDWR);
  if (!is_ready_) {
    server_.signal(SIGKILL);
  }
}

std::unique_ptr<RankGroup> ForkServer::start(const Job& job, const std::function<void()>& poll) {
  is_ready_ = false;
  auto group = std::make_unique<RankGroup>(job, [&](const std::vector<base::Descriptor>& descriptors, RankGroup&) {
    if (!send_job(socket_.parent.get(), job, descriptors)) {
      throw_server_died();
    }
    return 0;
  });
  try {
    for (pollfd answer{group->descriptor(), POLLIN, 0}; group->supervisor() == 0; group->update()) {
      throw_if_interrupted();
      if (poll) {
        poll();
      }
      ::poll(&answer, 1, kServerPollMilliseconds);
      read_output();
      // A process that the server started while importing may keep its socket open after its death.
      if (server_.update(); server_.all_ended()) {
        throw_server_died();
      }
    }
  } catch (...) {
    if (group->is_disconnected() && group->supervisor() == 0) {
      throw_server_died();
    }
    throw;
  }
  is_ready_ = true;
  return group;
}

void ForkServer::read_output() {
  for (std::string bytes; !(bytes = base::read_some(server_.ranks()[0].pipes[0].get())).empty();) {
    append_to_tail(output_tail_, bytes);
  }
}

void ForkServer::throw_server_died() {
  // A server may close its socket while unwinding, before it has printed why.
  pollfd event{server_.descriptor(), POLLIN, 0};
  for (const double deadline = base::unix_seconds() + kServerExitSeconds;
       !server_.all_ended() && base::unix_seconds() < deadline; server_.update()) {
    poll(&event, 1, kServerPollMilliseconds);
  }
  read_output();
  const std::string printed = output_tail_.substr(0, output_tail_.find_last_not_of('\n') + 1);
  throw base::Error(fmt::format("{} ended with status {} before the job was done{}{}", name_,
                                base::shell_status(server_.ranks()[0].status.value_or(SIGKILL)),
                                printed.empty() ? "" : "; it printed:\n", printed));
}

JobReceiver::JobReceiver(int socket) : socket_(socket) {
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  adopt_orphans();
}

const Job* JobReceiver::receive() {
  while ((message_ = receive_job(socket_.get()))) {
    // The client may have given up on the job, or died, while this server was importing.
    if (pollfd hung_up{message_->descriptors.front().get(), POLLRDHUP, 0}; poll(&hung_up, 1, 0) <= 0) {
      return &message_->job;
    }
    remove_tree(message_->job.temporary);
  }
  return nullptr;
}

void JobReceiver::refuse(std::string_view reason) {
  send_event(message_->descriptors.front().get(), {.kind = SupervisorEvent::Kind::kRefused}, reason);
  message_.reset();
}

std::optional<int> JobReceiver::fork_ranks() {
  const pid_t supervisor = base::fork_child();
  if (supervisor == 0) {
    socket_.reset();
    return supervise(message_->job, std::move(message_->descriptors), false);
  }
  // The client takes the closing of the control socket to mean that all processes are gone, so keep it until then.
  message_->descriptors.resize(1);
  if (base::wait_for(supervisor) != 0) {
    end_descendants();
  }
  message_.reset();
  return std::nullopt;
}

}  // namespace rankwise::process
