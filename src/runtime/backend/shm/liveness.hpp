#pragma once

#include <future>
#include <memory>
#include <optional>
#include <span>
#include <thread>

#include "runtime/backend/shm/segment.hpp"

namespace rankwise::runtime {

/// Shows a group that this rank is alive, tells whether the other ranks are, and names the culprit. Thread-safe.
class Liveness {
 public:
  Liveness(std::shared_ptr<Segment> segment, Members members);
  ~Liveness();

  [[nodiscard]] const Segment& segment() const { return *segment_; }
  [[nodiscard]] const Members& members() const { return members_; }

  /// Ends this rank's waits, and those of its peers for it.
  void leave();
  [[nodiscard]] bool has_left() const { return own().state.load() == RankState::kLeft; }

  [[nodiscard]] RankState state_of(int peer) const;
  [[nodiscard]] bool is_gone(int peer) const { return state_of(peer) >= RankState::kLeft; }

  /// Whether the ranks outnumber the cores that they may use. Valid after `count_cores`, which needs all to be present.
  [[nodiscard]] bool oversubscribed() const { return oversubscribed_; }
  void count_cores();

  /// Publishes which rank this one waits for, so that a timeout elsewhere can name the end of the chain.
  void note_waiting_for(std::optional<int> peer) const { own().waits_for.store(peer.value_or(-1) + 1); }
  [[nodiscard]] std::optional<int> waiting_for() const {
    const int peer = own().waits_for.load() - 1;
    return peer < 0 ? std::nullopt : std::optional(peer);
  }

  /// The error for a call that cannot end because `peers` are gone or have given up. Names the rank that failed first,
  /// and publishes that rank for those that wait for this one.
  [[nodiscard]] PeerError lost_error(Operation operation, std::span<const int> peers) const;

  /// The error for a call that has waited too long for `peers`. Also publishes the culprit.
  [[nodiscard]] PeerError timeout_error(Operation operation, Timeout timeout, std::span<const int> peers) const;

  /// Called after a successful call: a timeout that this rank recovered from must not explain a later failure.
  void clear_blame() const {
    const int blamed = own().blamed.load(std::memory_order_relaxed);
    if (blamed != 0 && !is_gone(blamed - 1)) {
      own().blamed.store(0);
    }
  }

 private:
  [[nodiscard]] SharedStatus& own() const { return segment_->status(members_.rank); }
  [[nodiscard]] int follow(int peer, std::atomic<std::int32_t> SharedStatus::* link) const;

  std::shared_ptr<Segment> segment_;
  Members members_;
  bool oversubscribed_ = true;
  std::promise<void> release_;
  std::thread mutex_thread_;
};

}  // namespace rankwise::runtime
