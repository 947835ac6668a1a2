#pragma once

#include "runtime/rpc/calls.hpp"
#include "runtime/rpc/channel.hpp"
#include "runtime/rpc/parting.hpp"
#include "runtime/rpc/references.hpp"

namespace rankwise::rpc {

/// Workers that part early wait this long for each other's last messages. MPI does not survive an abandoned one.
inline constexpr std::chrono::seconds kLeavingGrace{1};

/// The inside of a Worker. Thread-safe.
///
/// One thread for each peer listens to it. It runs none of the program's code and waits for nothing but that peer, so
/// answers always get through. All else runs on the Executor. A message to oneself skips the wire and nothing more.
class Agent : public std::enable_shared_from_this<Agent> {
 public:
  Agent(Worker& worker, Roster roster, std::vector<Handler> handlers, std::chrono::milliseconds timeout);

  /// Functions may run from here on.
  void start();

  [[nodiscard]] const Roster& roster() const { return roster_; }

  std::shared_ptr<Outcome> call(int callee, std::string_view function, Message request, Take take, Patience timeout);
  std::shared_ptr<Reference> keep(Value value);

  void shutdown(Patience timeout);

  /// Tells the peers `why`, fails this worker's calls and ends its threads. Harmless if that has been done.
  void leave(const std::string& why);

 private:
  void send_request(int callee, Message request);
  void transmit(int peer, Message message);

  void listen(int peer);
  void dispatch(int peer, Message message);
  void serve(int caller, Message request);
  Message answer(int caller, Message request);
  void conclude(const Call& call, Message answer);
  void land(int peer, Message& message) const;

  std::vector<int> drain(Clock::time_point deadline);
  void close(const std::string& why, Clock::time_point deadline);

  Worker& worker_;
  Roster roster_;
  std::vector<Handler> handlers_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Executor> executor_ = std::make_shared<Executor>();
  std::shared_ptr<const Venue> venue_;
  std::shared_ptr<References> references_;
  Calls calls_{roster_};
  Parting parting_{roster_.rank(), roster_.size()};
  std::map<int, Channel> channels_;
  std::vector<std::thread> listeners_;
  std::mutex closing_;
  std::atomic<bool> closed_{false};
};

/// Without the backtrace that a c10::Error has.
std::string text_of(const std::exception_ptr& error);

}  // namespace rankwise::rpc
