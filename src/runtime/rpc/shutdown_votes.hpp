#pragma once

#include "runtime/backend/thread_pool.hpp"

namespace rankwise::runtime {

/// The votes by which workers agree that all are idle. Thread-safe.
///
/// Shutdown goes in rounds. In each, a worker waits until it is idle, tells all peers whether it has been busy since
/// its last vote, and waits for their votes. A vote arrives after all that its sender has sent before. So after a round
/// in which nobody was busy, no request is under way, not even one whose caller has given up on it.
class ShutdownVotes {
 public:
  struct Round {
    bool busy = false;           ///< Whether some peer has been busy.
    std::vector<int> missing{};  ///< The peers whose votes had not come by the deadline.
  };

  ShutdownVotes(int rank, int size) : peers_(size) { peers_[rank].closed = true; }

  void record_vote(int peer, bool busy) {
    const std::scoped_lock lock(mutex_);
    peers_[peer].votes.push_back(busy);
    changed_.notify_all();
  }

  /// Nothing more will come from the peer. `loss` is empty if it has shut down normally.
  void record_last_message(int peer, const std::string& loss) {
    const std::scoped_lock lock(mutex_);
    peers_[peer].closed = true;
    if (!loss.empty() && !first_loss_) {
      first_loss_.emplace(peer, loss);
    }
    changed_.notify_all();
  }

  Round await_votes(Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [&] { return std::ranges::none_of(peers_, &Peer::lacks_vote); });
    Round round;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      Peer& peer = peers_[rank];
      if (peer.lacks_vote()) {
        round.missing.push_back(rank);
      } else if (!peer.votes.empty()) {
        round.busy = round.busy || peer.votes.front();
        peer.votes.pop_front();
      }
    }
    return round;
  }

  /// Waits until `record_last_message` has been called for all peers.
  void await_all_closed(Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [&] { return std::ranges::all_of(peers_, &Peer::closed); });
  }

  /// The first peer that was lost, and how.
  [[nodiscard]] std::optional<std::pair<int, std::string>> first_loss() {
    const std::scoped_lock lock(mutex_);
    return first_loss_;
  }

 private:
  struct Peer {
    std::deque<bool> votes;
    bool closed = false;

    [[nodiscard]] bool lacks_vote() const { return votes.empty() && !closed; }
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::optional<std::pair<int, std::string>> first_loss_;
};

}  // namespace rankwise::runtime
