#pragma once

#include "rankwise/comm.hpp"
#include "runtime/rpc/executor.hpp"
#include "runtime/rpc/message.hpp"

namespace rankwise::rpc {

/// The messages between this worker and one peer, which arrive in the order in which they were sent.
class Channel {
 public:
  Channel(Group group, int peer);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  /// Thread-safe, and never waits for the peer. Drops the message after one of Kind::kLast, and after `cut`. If the
  /// peer is lost, only `receive` says so.
  void send(const Message& message);

  /// For one thread. Waits without limit. Throws c10::DistBackendError if the peer is lost or the group is closed, and
  /// another c10::Error if the message is malformed.
  Message receive();

  /// Gives up on all that is not yet sent.
  void cut();

  /// After the message of Kind::kLast: waits until all have been received, or the channel is cut.
  void flush(Clock::time_point deadline);

 private:
  /// Shared with the pieces in flight, which the group may hold for longer than the channel lives.
  struct Outbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Piece> backlog;
    int in_flight = 0;
    bool posting = false;  ///< One thread at a time hands pieces to the group, which keeps them in order.
    bool ended = false;
    bool cut = false;

    [[nodiscard]] bool can_post() const;
  };

  void post_backlog(std::unique_lock<std::mutex>& lock);
  void post(Piece piece);
  void pump();

  Group group_;
  int peer_;
  std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
  std::thread pump_;  ///< Started when a backlog is first left behind.
};

}  // namespace rankwise::rpc
