#pragma once

#include <deque>
#include <list>
#include <vector>

#include "runtime/backend/shm/copy.hpp"
#include "runtime/backend/shm/liveness.hpp"
#include "runtime/backend/shm/pipe.hpp"

namespace rankwise::runtime {

/// A send or receive in progress. The mutex of its PointToPoint guards all members but `finished`.
struct Transfer {
  TransferRequest request{};
  Completion completion{};
  std::exception_ptr error{};
  Clock::time_point deadline = Clock::time_point::max();
  std::uint64_t number = 0;  ///< A send's index among the sends to its peer.
  size_t moved = 0;
  bool announced = false;  ///< A send's envelope has been written.
  bool written = false;    ///< A send's whole payload has been written.
  bool matched = false;
  std::atomic<bool> finished{false};
};

using TransferPtr = std::shared_ptr<Transfer>;

/// The queues that all connections of a rank share.
struct TransferQueues {
  std::list<TransferPtr> receives;  ///< Not yet matched, oldest first.
  std::vector<TransferPtr> ended;   ///< Their completions have not been called yet.
};

/// The messages between this rank and one peer. Never blocks, and is not thread-safe.
///
/// A message is an envelope and then its payload, streamed through a pipe. The receiver replies with an ack that quotes
/// its own call, so both ends see a mismatch. A message with no matching receive stays in the pipe, unless a receive
/// may be waiting for a later one: then it is buffered on the heap as unexpected.
class Connection {
 public:
  Connection(const Liveness& liveness, int peer, TransferQueues& queues);

  void send(TransferPtr transfer);

  /// Matches the receive with the oldest unexpected message that has its tag. Returns whether there was one.
  bool match_unexpected(const TransferPtr& receive);

  /// Moves a bounded amount each way. Returns whether anything moved.
  bool step();

  /// Every transfer that depends on this peer, except unmatched receives.
  [[nodiscard]] std::vector<TransferPtr> transfers() const;

  /// Fails those transfers and tells the peer. The connection cannot be used afterwards.
  void abort(const std::function<PeerError(Operation)>& error);

  [[nodiscard]] bool is_aborted() const { return aborted_; }
  [[nodiscard]] bool is_aborted_by_peer() const { return inward().aborted.load() != 0; }

 private:
  /// Precedes a payload, and also serves as an ack.
  struct Envelope {
    CallSpec call;
    std::uint64_t number;
    std::uint64_t bytes;
    int tag;
  };

  struct Incoming {
    Envelope envelope{};
    std::vector<std::byte> buffer{};
    size_t moved = 0;
    TransferPtr receive{};
  };

  [[nodiscard]] PipeControl& outward() const {
    return liveness_.segment().pipe_control(liveness_.members().rank, peer_);
  }
  [[nodiscard]] PipeControl& inward() const {
    return liveness_.segment().pipe_control(peer_, liveness_.members().rank);
  }

  bool write_messages();
  bool read_messages();
  bool write_acks();
  bool read_acks();
  bool begin_incoming();
  void end_if_done(const TransferPtr& send);
  void match(Incoming& incoming, const TransferPtr& receive);

  const Liveness& liveness_;
  int peer_;
  TransferQueues& queues_;
  PipeEnd out_, in_, acks_out_, acks_in_;
  AdaptiveCopier copier_;
  std::uint64_t sent_ = 0;
  std::deque<TransferPtr> unwritten_;
  std::deque<TransferPtr> sends_;  ///< All sends that have not ended.
  std::optional<Incoming> incoming_;
  std::list<Incoming> unexpected_;
  std::deque<Envelope> acks_due_;
  std::vector<TransferPtr> received_;  ///< End once their acks are written, so that the process may then exit.
  bool aborted_ = false;
};

}  // namespace rankwise::runtime
