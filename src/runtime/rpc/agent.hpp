#pragma once

#include "runtime/rpc/channel.hpp"
#include "runtime/rpc/pending_calls.hpp"
#include "runtime/rpc/references.hpp"
#include "runtime/rpc/shutdown_votes.hpp"

namespace rankwise::runtime {

/// How long workers that leave early wait for each other's last messages. MPI does not survive an abandoned one.
inline constexpr std::chrono::seconds kLastMessageGrace{1};

/// The implementation of a Worker. Thread-safe.
///
/// One thread listens to each peer. It runs none of the program's code and waits only for that peer, so answers always
/// get through. Everything else runs in the thread pool. A message to oneself skips only the Channel.
class Agent : public std::enable_shared_from_this<Agent> {
 public:
  Agent(Worker& worker, WorkerDirectory directory, std::vector<Handler> handlers, std::chrono::milliseconds timeout);

  /// Starts the listeners, after which functions may run.
  void start();

  [[nodiscard]] const WorkerDirectory& directory() const { return directory_; }

  std::shared_ptr<FutureState> call(int callee, std::string_view function, Message request, Decoder take,
                                    OptionalTimeout timeout);
  std::shared_ptr<Reference> keep(AnyValue value);

  void shutdown(OptionalTimeout timeout);

  /// Tells the peers `why`, fails this worker's calls and ends its threads. Idempotent.
  void leave(const std::string& why);

 private:
  void send_request(int callee, Message request);
  void transmit(int peer, Message message);

  void listen(int peer);
  void dispatch(int peer, Message message);
  void serve(int caller, Message request);
  Message answer(int caller, Message request);
  void complete_call(const PendingCall& call, Message answer);
  void place_on_devices(int peer, Message& message) const;

  std::vector<int> drain(Clock::time_point deadline);
  void close(const std::string& why, Clock::time_point deadline);

  Worker& worker_;
  WorkerDirectory directory_;
  std::vector<Handler> handlers_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<ThreadPool> pool_ = std::make_shared<ThreadPool>();
  std::shared_ptr<const CallbackContext> context_;
  std::shared_ptr<References> references_;
  PendingCalls calls_{directory_};
  ShutdownVotes votes_{directory_.rank(), directory_.size()};
  std::map<int, Channel> channels_;
  std::vector<std::thread> listeners_;
  std::mutex closing_;
  std::atomic<bool> closed_{false};
};

/// An exception's message, without the backtrace that a c10::Error has.
std::string text_of(const std::exception_ptr& error);

}  // namespace rankwise::runtime
