#include "process/fork_server.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <cstdio>

#include "process/channel.hpp"
#include "process/interrupt.hpp"
#include "process/keeper.hpp"
#include "process/process_tree.hpp"
#include "process/supervisor.hpp"

namespace rankwise::process {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kTickMilliseconds = 100;
constexpr int kExitMilliseconds = 2000;

JobResult collect_result(pid_t supervisor, int report) {
  std::optional<JobResult> result = receive_result(report);
  const int status = wait_for(supervisor);
  if (result) {
    return std::move(*result);
  }
  end_descendants();
  return {.error = fmt::format("the ranks' supervisor ended with status {}", shell_status(status))};
}

}  // namespace

ForkServer::ForkServer(std::vector<std::string> argv, const std::map<std::string, std::string>& environment,
                       const std::function<void()>& clean_up) {
  if (argv.empty()) {
    throw base::Error("the fork server needs a program to start");
  }
  program_ = argv.front();
  Channel socket = make_socket_pair();
  Channel lifeline = make_socket_pair();
  Channel output = make_pipe();
  keeper_ = fork();
  if (keeper_ < 0) {
    base::throw_errno("cannot start " + program_);
  }
  if (keeper_ == 0) {
    keep_server(std::move(argv), environment, {lifeline.theirs.get(), socket.theirs.get(), output.theirs.get()},
                clean_up);
  }
  socket_ = std::move(socket.ours);
  lifeline_ = std::move(lifeline.ours);
  output_ = std::move(output.ours);
  fcntl(output_.get(), F_SETFL, O_NONBLOCK);
}

ForkServer::~ForkServer() {
  if (idle_) {
    // An orderly exit lets the server's libraries remove their temporary files.
    shutdown(socket_.get(), SHUT_RDWR);
    await_exit(kExitMilliseconds);
  }
  stop();
}

JobResult ForkServer::run(const Job& job, const std::function<void()>& tick) {
  if (keeper_ < 0) {
    throw base::Error(program_ + " has been stopped and takes no more jobs");
  }
  idle_ = false;
  try {
    throw_if_interrupted();
    if (!send_job(socket_.get(), job)) {
      throw_server_died();
    }
    JobResult result = await_result(tick);
    idle_ = true;
    return result;
  } catch (...) {
    stop();
    throw;
  }
}

JobResult ForkServer::await_result(const std::function<void()>& tick) {
  std::array<pollfd, 2> watched{{{socket_.get(), POLLIN, 0}, {output_.get(), POLLIN, 0}}};
  for (auto next_tick = Clock::now();;) {
    throw_if_interrupted();
    if (tick && Clock::now() >= next_tick) {
      next_tick = Clock::now() + std::chrono::milliseconds(kTickMilliseconds);
      tick();
    }
    if (poll(watched.data(), watched.size(), kTickMilliseconds) <= 0) {
      continue;
    }
    if (watched[1].revents != 0) {
      const std::string bytes = read_some(output_.get());
      append_to_tail(output_tail_, bytes);
      watched[1].fd = bytes.empty() ? -1 : output_.get();
    }
    if (watched[0].revents != 0) {
      if (std::optional<JobResult> result = receive_result(socket_.get())) {
        return std::move(*result);
      }
      throw_server_died();
    }
  }
}

void ForkServer::await_exit(int milliseconds) noexcept {
  pollfd keeper_gone{lifeline_.get(), POLLIN, 0};
  poll(&keeper_gone, 1, milliseconds);
}

void ForkServer::throw_server_died() {
  // A server may drop its socket while unwinding, before it has printed why.
  await_exit(kExitMilliseconds);
  stop();
  append_to_tail(output_tail_, read_some(output_.get()));
  output_tail_.erase(output_tail_.find_last_not_of('\n') + 1);
  throw base::Error(fmt::format("{} ended with status {} before the job was done{}{}", program_, exit_status_,
                                output_tail_.empty() ? "" : "; it printed:\n", output_tail_));
}

void ForkServer::stop() noexcept {
  if (keeper_ > 0) {
    // Unlike close, this also works while a child of the client holds a copy.
    shutdown(lifeline_.get(), SHUT_RDWR);
    exit_status_ = shell_status(wait_for(std::exchange(keeper_, -1)));
  }
}

std::optional<std::vector<std::string>> serve_jobs(int socket_fd) {
  const base::Descriptor client(socket_fd);
  fcntl(client.get(), F_SETFD, FD_CLOEXEC);
  adopt_orphans();
  while (std::optional<Job> job = receive_job(client.get())) {
    Channel report = make_socket_pair();
    std::fflush(nullptr);  // Or every rank would print the server's buffered output again.
    const pid_t supervisor = fork();
    if (supervisor < 0) {
      base::throw_errno("cannot fork a supervisor");
    }
    if (supervisor == 0) {
      report.ours.reset();
      supervise(*job, client.get(), report.theirs.get());
      return std::move(job->command);
    }
    report.theirs.reset();
    send_result(client.get(), collect_result(supervisor, report.ours.get()));
  }
  return std::nullopt;
}

}  // namespace rankwise::process
