#pragma once

#include <string>

#include "runtime/rpc/executor.hpp"

namespace rankwise::rpc {

/// What a worker has heard from its peers about shutting down. Thread-safe.
///
/// Shutdown goes in rounds. In each, a worker waits until it is idle, tells all peers whether it has been busy since
/// its last vote, and waits for their votes. A vote travels behind all that its sender has sent before. So after a
/// round in which nobody was busy, no request is under way, not even one whose caller has given up on it.
class Parting {
 public:
  struct Round {
    bool busy = false;           ///< Whether some peer has been.
    std::vector<int> missing{};  ///< The peers whose votes had not come by the deadline.
  };

  Parting(int rank, int size);

  void hear_vote(int peer, bool busy);

  /// Nothing more will come from the peer. `loss` is empty if it has shut down in order.
  void hear_last(int peer, const std::string& loss);

  Round await_votes(Clock::time_point deadline);

  /// Until `hear_last` has been called for all peers.
  void await_silence(Clock::time_point deadline);

  /// The first peer that was lost, and how.
  [[nodiscard]] std::optional<std::pair<int, std::string>> first_loss();

 private:
  struct Peer {
    std::deque<bool> votes;
    bool silent = false;

    [[nodiscard]] bool owes_vote() const { return votes.empty() && !silent; }
  };

  std::mutex mutex_;
  std::condition_variable heard_;
  std::vector<Peer> peers_;
  std::optional<std::pair<int, std::string>> first_loss_;
};

}  // namespace rankwise::rpc
