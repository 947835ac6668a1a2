#include "runtime/rpc/parting.hpp"

#include <algorithm>

namespace rankwise::rpc {

Parting::Parting(int rank, int size) : peers_(size) { peers_[rank].silent = true; }

void Parting::hear_vote(int peer, bool busy) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].votes.push_back(busy);
  heard_.notify_all();
}

void Parting::hear_last(int peer, const std::string& loss) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].silent = true;
  if (!loss.empty() && !first_loss_) {
    first_loss_.emplace(peer, loss);
  }
  heard_.notify_all();
}

Parting::Round Parting::await_votes(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  heard_.wait_until(lock, deadline, [&] { return std::ranges::none_of(peers_, &Peer::owes_vote); });
  Round round;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.owes_vote()) {
      round.missing.push_back(rank);
    } else if (!peer.votes.empty()) {
      round.busy = round.busy || peer.votes.front();
      peer.votes.pop_front();
    }
  }
  return round;
}

void Parting::await_silence(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  heard_.wait_until(lock, deadline, [&] { return std::ranges::all_of(peers_, &Peer::silent); });
}

std::optional<std::pair<int, std::string>> Parting::first_loss() {
  const std::scoped_lock lock(mutex_);
  return first_loss_;
}

}  // namespace rankwise::rpc
