#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/backend/shm/copy.hpp"
#include "runtime/backend/shm/pipe.hpp"
#include "runtime/backend/shm/seat.hpp"
#include "runtime/backend/shm/transfer.hpp"

namespace rankwise::shm {

/// What the routes of a rank have in common.
struct Desk {
  std::list<TransferPtr> receives;  ///< Not yet matched, oldest first.
  std::vector<TransferPtr> ended;   ///< Their completions are due.
};

/// The messages between this rank and one peer. It never blocks, and is not thread-safe.
///
/// A message is an envelope and then its payload, streamed through a pipe. The receiver answers with a receipt that
/// quotes its own call, so both ends see a misfit. A message that nobody wants stays in the pipe, unless a receive may
/// be waiting for one behind it: then it is set aside on the heap.
class Route {
 public:
  Route(const Seat& seat, int peer, Desk& desk);

  void send(TransferPtr transfer);

  /// Gives the receive the oldest message with its tag that was set aside, if there is one.
  bool claim(const TransferPtr& receive);

  /// Moves a bounded amount each way. Returns whether anything moved.
  bool step();

  /// Every transfer that needs this peer to go on, except the unmatched receives on the desk.
  [[nodiscard]] std::vector<TransferPtr> transfers() const;

  /// Fails those transfers and tells the peer so, after which the route is useless.
  void cut(const std::function<PeerError(Operation)>& error);

  [[nodiscard]] bool is_cut() const { return cut_; }
  [[nodiscard]] bool is_cut_by_peer() const { return inward().cut.load() != 0; }

 private:
  /// Also the form of a receipt.
  struct Envelope {
    Call call;
    std::uint64_t number;
    std::uint64_t bytes;
    int tag;
  };

  struct Arrival {
    Envelope envelope{};
    std::vector<std::byte> aside{};
    size_t moved = 0;
    TransferPtr receive{};
  };

  [[nodiscard]] Channel& outward() const { return seat_.segment().channel(seat_.members().rank, peer_); }
  [[nodiscard]] Channel& inward() const { return seat_.segment().channel(peer_, seat_.members().rank); }

  bool write_messages();
  bool read_messages();
  bool write_receipts();
  bool read_receipts();
  bool begin_arrival();
  void end_if_done(const TransferPtr& send);
  void match(Arrival& arrival, const TransferPtr& receive);

  const Seat& seat_;
  int peer_;
  Desk& desk_;
  PipeEnd out_, in_, receipts_out_, receipts_in_;
  CopierIn copier_;
  std::uint64_t sent_ = 0;
  std::deque<TransferPtr> unwritten_;
  std::deque<TransferPtr> sends_;  ///< All that have not ended.
  std::optional<Arrival> arriving_;
  std::list<Arrival> set_aside_;
  std::deque<Envelope> receipts_due_;
  std::vector<TransferPtr> received_;  ///< They end once their receipts are out, so that the process may then exit.
  bool cut_ = false;
};

}  // namespace rankwise::shm
