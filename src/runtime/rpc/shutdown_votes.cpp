#include "runtime/rpc/shutdown_votes.hpp"

#include <algorithm>

namespace rankwise::runtime {

ShutdownVotes::ShutdownVotes(int rank, int size) : peers_(size) { peers_[rank].closed = true; }

void ShutdownVotes::record_vote(int peer, bool busy) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].votes.push_back(busy);
  changed_.notify_all();
}

void ShutdownVotes::record_last_message(int peer, const std::string& loss) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].closed = true;
  if (!loss.empty() && !first_loss_) {
    first_loss_.emplace(peer, loss);
  }
  changed_.notify_all();
}

ShutdownVotes::Round ShutdownVotes::await_votes(Clock::time_point deadline) {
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

void ShutdownVotes::await_all_closed(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return std::ranges::all_of(peers_, &Peer::closed); });
}

std::optional<std::pair<int, std::string>> ShutdownVotes::first_loss() {
  const std::scoped_lock lock(mutex_);
  return first_loss_;
}

}  // namespace rankwise::runtime
