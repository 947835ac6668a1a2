#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <thread>

#include "runtime/backend/shm/members.hpp"
#include "runtime/backend/shm/segment.hpp"

namespace rankwise::shm {

/// One rank's place in a segment: it shows the others that this rank lives, and tells whether they do. Thread-safe.
class Seat {
 public:
  Seat(std::shared_ptr<Segment> segment, Members members);
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;
  ~Seat();

  [[nodiscard]] const Segment& segment() const { return *segment_; }
  [[nodiscard]] const Members& members() const { return members_; }

  /// Ends this rank's waits, and those of its peers for it.
  void leave();
  [[nodiscard]] bool has_left() const { return own().state.load() == State::kLeft; }

  [[nodiscard]] State state_of(int peer) const;
  [[nodiscard]] bool is_gone(int peer) const { return state_of(peer) >= State::kLeft; }

  /// Whether the ranks outnumber the cores that they may use. Valid after `count_cores`, which needs all to be present.
  [[nodiscard]] bool crowded() const { return crowded_; }
  void count_cores();

  /// Makes known for whom this rank sleeps, so that a timeout elsewhere can name the end of the chain.
  void note_waiting_for(std::optional<int> peer) const { own().waits_for.store(peer.value_or(-1) + 1); }
  [[nodiscard]] std::optional<int> waiting_for() const {
    const int peer = own().waits_for.load() - 1;
    return peer < 0 ? std::nullopt : std::optional(peer);
  }

  /// The error for a call that cannot end because `peers` are gone or have given up. It names the rank with which the
  /// trouble began, and leaves that name for those who in turn wait for this rank.
  [[nodiscard]] PeerError lost(Operation operation, std::span<const int> peers) const;

  /// The same for a call that has waited too long for `peers`.
  [[nodiscard]] PeerError late(Operation operation, Timeout timeout, std::span<const int> peers) const;

  /// After a call that succeeded. The rank has got over a timeout, which no longer explains what becomes of it.
  void carry_on() const {
    const int excuse = own().excuse.load(std::memory_order_relaxed);
    if (excuse != 0 && !is_gone(excuse - 1)) {
      own().excuse.store(0);
    }
  }

 private:
  [[nodiscard]] Presence& own() const { return segment_->presence(members_.rank); }
  [[nodiscard]] int follow(int peer, std::atomic<std::int32_t> Presence::* link) const;

  std::shared_ptr<Segment> segment_;
  Members members_;
  bool crowded_ = true;
  std::promise<void> release_;
  std::thread holder_;
};

}  // namespace rankwise::shm
