#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "process/job.hpp"

namespace rankwise::process {

/// Owns a process that loads its libraries once and then forks every rank of every run. Not thread-safe.
///
/// The tree is client > keeper > server > supervisor (one per job) > ranks. The keeper exists because a server that is
/// still importing cannot notice that the client has died, and would not end what its imports have started.
class ForkServer {
 public:
  /// Starts `argv` plus the number of a socket that it must pass to serve_jobs, and does not wait for it to be ready.
  /// `environment` is added to the caller's. Call it before starting threads.
  /// The keeper calls `clean_up` when all is ended, even if the caller has been killed.
  ForkServer(
      std::vector<std::string> argv, const std::map<std::string, std::string>& environment,
      const std::function<void()>& clean_up = [] {});
  /// Returns only when the server and everything below it are gone.
  ~ForkServer();
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;

  /// Runs the job to its end, calling `tick` about every 100 ms. Throws Interrupted, or Error quoting the server's
  /// output if it has died. After any exception no process is left and the server takes no more jobs.
  JobResult run(const Job& job, const std::function<void()>& tick);

 private:
  JobResult await_result(const std::function<void()>& tick);
  void await_exit(int milliseconds) noexcept;
  [[noreturn]] void throw_server_died();
  void stop() noexcept;

  std::string program_;
  base::Descriptor socket_;
  base::Descriptor lifeline_;  // Never written: its closing tells the keeper to end everything.
  base::Descriptor output_;
  std::string output_tail_;
  pid_t keeper_ = -1;
  int exit_status_ = 0;
  bool idle_ = false;  // The server has answered its last job, so it will notice a hang-up.
};

/// The server's loop; takes ownership of the socket. Returns a job's command only in a freshly forked rank, with its
/// environment, output, signals and sandbox in place. Returns nullopt in the server when the client hangs up.
std::optional<std::vector<std::string>> serve_jobs(int socket_fd);

}  // namespace rankwise::process
