#include "runtime/backend/shm/seat.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::shm {

Seat::Seat(std::shared_ptr<Segment> segment, Members members)
    : segment_(std::move(segment)), members_(std::move(members)) {
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(&own().life, &kind);
  if (errno != 0) {
    base::throw_errno("this system has no robust mutexes, by which ranks see each other die");
  }
  pthread_mutexattr_destroy(&kind);
  if (sched_getaffinity(0, sizeof(cpu_set_t), &own().cpus) != 0) {
    std::ranges::fill(std::as_writable_bytes(std::span(&own().cpus, 1)), std::byte{0xFF});
  }

  // A mutex belongs to a thread, and the caller's may end before the group does. Unlike a process id or a socket, it
  // needs no common PID namespace, is not kept open by forked children, and is released before memory is torn down.
  std::promise<void> holding;
  const std::future<void> held = holding.get_future();
  holder_ = std::thread([this, holding = std::move(holding), released = release_.get_future()]() mutable {
    pthread_mutex_lock(&own().life);
    own().state.store(State::kPresent);
    holding.set_value();
    released.wait();
    pthread_mutex_unlock(&own().life);
  });
  held.wait();
}

Seat::~Seat() {
  leave();
  release_.set_value();
  holder_.join();
}

void Seat::leave() {
  own().state.store(State::kLeft);
  segment_->round_bell().ring();
  for (int peer = 0; peer < members_.size(); ++peer) {
    segment_->presence(peer).mail.ring();
  }
}

State Seat::state_of(int peer) const {
  Presence& presence = segment_->presence(peer);
  State state = presence.state.load();
  if (state != State::kPresent || peer == members_.rank) {
    return state;
  }
  const int status = pthread_mutex_trylock(&presence.life);
  if (status == EOWNERDEAD) {
    presence.state.compare_exchange_strong(state, State::kDead);
    pthread_mutex_consistent(&presence.life);
  }
  if (status == EOWNERDEAD || status == 0) {
    pthread_mutex_unlock(&presence.life);
  }
  return presence.state.load();
}

void Seat::count_cores() {
  cpu_set_t all = own().cpus;
  for (int peer = 0; peer < members_.size(); ++peer) {
    CPU_OR(&all, &all, &segment_->presence(peer).cpus);
  }
  crowded_ = CPU_COUNT(&all) < members_.size();
}

int Seat::follow(int peer, std::atomic<std::int32_t> Presence::* link) const {
  for (int hops = 0; hops < members_.size(); ++hops) {
    const int next = (segment_->presence(peer).*link).load() - 1;
    if (next < 0 || next == members_.rank) {
      break;
    }
    peer = next;
  }
  return peer;
}

PeerError Seat::lost(Operation operation, std::span<const int> peers) const {
  // Of several that are gone, the one that died with no excuse is the likeliest to have gone first.
  const int peer = *std::ranges::max_element(peers, {}, [&](int rank) {
    const int origin = follow(rank, &Presence::excuse);
    return std::pair(state_of(origin) == State::kDead, origin == rank);
  });
  const int culprit = follow(peer, &Presence::excuse);
  own().excuse.store(culprit + 1);

  const State state = state_of(culprit);
  std::string cause = members_.name(culprit);
  if (segment_->presence(culprit).excuse.load() == members_.rank + 1) {
    cause += " gave up waiting for this rank";
  } else if (state == State::kDead) {
    cause += " is dead";
  } else {
    cause += state == State::kLeft ? " has left the group" : " did not answer in time";
  }
  if (culprit != peer) {
    cause += fmt::format(", and {} gave up on it", members_.name(peer));
  }
  return lost_peer(members_, operation, cause);
}

PeerError Seat::late(Operation operation, Timeout timeout, std::span<const int> peers) const {
  const int excused = follow(peers.front(), &Presence::excuse);
  const int last = follow(excused, &Presence::waits_for);
  own().excuse.store(last + 1);
  const bool further = std::ranges::count(peers, last) == 0;
  return timed_out(members_, operation, timeout,
                   members_.name(peers) + (further ? ", held up in turn by " + members_.name(last) : ""));
}

}  // namespace rankwise::shm
