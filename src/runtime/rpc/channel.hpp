#pragma once

#include "rankwise/comm.hpp"
#include "runtime/backend/thread_pool.hpp"
#include "runtime/rpc/message.hpp"

namespace rankwise::runtime {

/// The messages between this worker and one peer, which arrive in the order in which they were sent.
class Channel {
 public:
  Channel(Group group, int peer) : group_(std::move(group)), peer_(peer) {}
  ~Channel();

  /// Thread-safe, and never waits for the peer. Drops the message after one of MessageKind::kLast, and after `abort`.
  /// If the peer is lost, only `receive` says so.
  void send(const Message& message);

  /// Only one thread may call it. Waits without limit. Throws c10::DistBackendError if the peer is lost or the group is
  /// closed, and another c10::Error if the message is malformed.
  Message receive();

  /// Drops all messages that are not yet sent.
  void abort();

  /// After a kLast message: waits until the peer has received everything, or the channel is aborted.
  void flush(Clock::time_point deadline);

 private:
  /// Shared with the frames in flight, which the group may hold for longer than the channel lives.
  struct Outbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Frame> backlog;
    int in_flight = 0;
    bool posting = false;  ///< Only one thread at a time posts frames, which keeps them in order.
    bool ended = false;
    bool aborted = false;

    [[nodiscard]] bool can_post() const;
  };

  void post_backlog(std::unique_lock<std::mutex>& lock);
  void post(Frame frame);
  void drain_backlog();

  Group group_;
  int peer_;
  std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
  std::thread backlog_thread_;  ///< Started when frames first exceed the window.
};

}  // namespace rankwise::runtime
