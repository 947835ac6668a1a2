#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "process/job_message.hpp"
#include "process/rank_group.hpp"

// A fork server loads its libraries once, and then forks the supervisor of each job:
//
//   client > supervisor > server > supervisor of one job > ranks
//
// The server has a supervisor of its own because it cannot notice its client's death while it is still importing.
namespace rankwise::process {

/// The client's end of a fork server. Not thread-safe.
class ForkServer {
 public:
  /// Executes `command` with one more argument, the number of a socket for a JobReceiver. The server has no standard
  /// input, and `environment` is added to the caller's. `clean_up` runs after all processes have ended, even if the
  /// caller has been killed. Neither constructor waits for the server to be ready.
  ForkServer(std::vector<std::string> command, const Environment& environment,
             const std::function<void()>& clean_up = {});

  /// Makes the server a fork of the caller, which calls `serve` with the socket. `serve` must not return. Error
  /// messages call the server `name`.
  ForkServer(std::string name, const std::function<void(int socket)>& serve, const Environment& environment = {},
             const std::function<void()>& clean_up = {});

  /// Returns when the server and everything below it are gone.
  ~ForkServer();
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;

  /// Returns once the server has taken the job, and calls `poll`, which may throw, about ten times a second until then.
  /// Throws JobRefused, Interrupted, or an Error that quotes the server's output if the server has died.
  std::unique_ptr<RankGroup> start(const Job& job, const std::function<void()>& poll = {});

 private:
  void read_output();
  [[noreturn]] void throw_server_died();

  std::string name_;
  base::Channel socket_;
  RankGroup server_;
  std::string output_tail_;
  bool is_ready_ = false;  // The server has taken its last job, so it will notice a hang-up.
};

/// The server's end of a ForkServer. The calling process must have one thread.
class JobReceiver {
 public:
  /// Takes ownership of the socket.
  explicit JobReceiver(int socket);

  /// Waits for the next job, which the caller must then refuse or fork. Null when the client has hung up.
  const Job* receive();
  void refuse(std::string_view reason);

  /// Returns in each rank with its number, as `supervise` does, and in the server with nullopt when the job is over.
  std::optional<int> fork_ranks();

 private:
  base::Descriptor socket_;
  std::optional<JobMessage> message_;
};

}  // namespace rankwise::process
