#include "runtime/backend/shm/liveness.hpp"

namespace rankwise::runtime {

Liveness::Liveness(std::shared_ptr<Segment> segment, Members members)
    : segment_(std::move(segment)), members_(std::move(members)) {
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(&own().alive_mutex, &kind);
  if (errno != 0) {
    base::throw_errno("this system has no robust mutexes, by which ranks see each other die");
  }
  pthread_mutexattr_destroy(&kind);
  if (sched_getaffinity(0, sizeof(cpu_set_t), &own().cpus) != 0) {
    std::ranges::fill(std::as_writable_bytes(std::span(&own().cpus, 1)), std::byte{0xFF});
  }

  // A dedicated thread holds the mutex, since the caller's may end first. Unlike a process id or a socket, a robust
  // mutex needs no common PID namespace, is not held by forked children, and is released before memory is torn down.
  std::promise<void> locked;
  const std::future<void> is_locked = locked.get_future();
  mutex_thread_ = std::thread([this, locked = std::move(locked), released = release_.get_future()]() mutable {
    pthread_mutex_lock(&own().alive_mutex);
    own().state.store(RankState::kPresent);
    locked.set_value();
    released.wait();
    pthread_mutex_unlock(&own().alive_mutex);
  });
  is_locked.wait();
}

Liveness::~Liveness() {
  leave();
  release_.set_value();
  mutex_thread_.join();
}

void Liveness::leave() {
  own().state.store(RankState::kLeft);
  segment_->round_event().notify();
  for (int peer = 0; peer < members_.size(); ++peer) {
    segment_->status(peer).p2p_event.notify();
  }
}

RankState Liveness::state_of(int peer) const {
  SharedStatus& status = segment_->status(peer);
  RankState state = status.state.load();
  if (state != RankState::kPresent || peer == members_.rank) {
    return state;
  }
  const int result = pthread_mutex_trylock(&status.alive_mutex);
  if (result == EOWNERDEAD) {
    status.state.compare_exchange_strong(state, RankState::kDead);
    pthread_mutex_consistent(&status.alive_mutex);
  }
  if (result == EOWNERDEAD || result == 0) {
    pthread_mutex_unlock(&status.alive_mutex);
  }
  return status.state.load();
}

void Liveness::count_cores() {
  cpu_set_t all = own().cpus;
  for (int peer = 0; peer < members_.size(); ++peer) {
    CPU_OR(&all, &all, &segment_->status(peer).cpus);
  }
  oversubscribed_ = CPU_COUNT(&all) < members_.size();
}

int Liveness::follow(int peer, std::atomic<std::int32_t> SharedStatus::* link) const {
  for (int hops = 0; hops < members_.size(); ++hops) {
    const int next = (segment_->status(peer).*link).load() - 1;
    if (next < 0 || next == members_.rank) {
      break;
    }
    peer = next;
  }
  return peer;
}

PeerError Liveness::lost_error(Operation operation, std::span<const int> peers) const {
  // Of several lost peers, one that died and blames nobody most likely failed first.
  const int peer = *std::ranges::max_element(peers, {}, [&](int rank) {
    const int origin = follow(rank, &SharedStatus::blamed);
    return std::pair(state_of(origin) == RankState::kDead, origin == rank);
  });
  const int culprit = follow(peer, &SharedStatus::blamed);
  own().blamed.store(culprit + 1);

  using enum failure::LostPeer::State;
  const RankState state = state_of(culprit);
  failure::LostPeer clause{{members_.in_job[culprit]}, state == RankState::kLeft ? kLeft : kSilent};
  if (segment_->status(culprit).blamed.load() == members_.rank + 1) {
    clause.state = kGaveUp;
  } else if (state == RankState::kDead) {
    clause.state = kDead;
  }
  if (culprit != peer) {
    clause.reported_by = members_.in_job[peer];
  }
  return lost_peer(members_, operation, clause);
}

PeerError Liveness::timeout_error(Operation operation, Timeout timeout, std::span<const int> peers) const {
  const int blamed_peer = follow(peers.front(), &SharedStatus::blamed);
  const int last = follow(blamed_peer, &SharedStatus::waits_for);
  own().blamed.store(last + 1);
  const auto held_up_by = std::ranges::count(peers, last) == 0 ? std::optional(members_.in_job[last]) : std::nullopt;
  return timed_out(members_, operation, {timeout, members_.job_ranks(peers), held_up_by});
}

}  // namespace rankwise::runtime
