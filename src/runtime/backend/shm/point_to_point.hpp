#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/backend/shm/route.hpp"
#include "runtime/backend/shm/standby.hpp"

namespace rankwise::shm {

/// Sends and receives. Thread-safe, and independent of the group's collectives.
///
/// Messages with the same sender, receiver and tag arrive in order. A send ends only once a receive has matched it.
/// Any thread that waits moves all transfers along, and a background thread does so when none waits.
class Mailbox {
 public:
  explicit Mailbox(const Seat& seat) : seat_(seat) {}

  /// The letter's bytes must stay valid until the completion has been called.
  TransferPtr post(const Letter& letter, Completion completion);

  /// Returns after the completion. `timeout` stands in for the letter's.
  void finish(const TransferPtr& transfer, std::optional<Timeout> timeout = std::nullopt);

  /// For a caller that wants the transfer done, and will not wait for it. This starts the timeout too.
  void hurry(const TransferPtr& transfer);

  /// Waits no longer than `timeout` for the sends so far to end.
  void drain(Timeout timeout);

  /// Once the seat is left: fails all transfers and ends the background thread.
  void stop();

 private:
  Route& route(int peer);
  [[nodiscard]] Doorbell& bell() const { return seat_.segment().presence(seat_.members().rank).mail; }

  template <typename Done>
  void move_until(const Done& done, bool patient);
  void move_in_background();
  bool step();
  bool step_routes();
  void fail_hopeless();
  void fail_orphans();
  void fail_overdue();
  void fail_route(int peer, const std::function<PeerError(Operation)>& error);
  void fail_unmatched(const std::function<std::optional<PeerError>(const Transfer&)>& verdict);
  bool complete_ended(std::unique_lock<std::mutex>& lock);
  void start_clock(Transfer& transfer, std::optional<Timeout> timeout);
  std::unique_lock<std::mutex> enter();

  const Seat& seat_;
  std::mutex mutex_;
  Desk desk_;
  std::map<int, Route> routes_;  ///< Made on first use, since their pages are too.
  std::atomic<int> pending_{0};
  std::atomic<int> pending_sends_{0};
  std::atomic<int> waiters_{0};
  std::atomic<int> knocking_{0};  ///< Threads that need the mutex, to which a polling thread must give way.
  Standby standby_{[this] { move_in_background(); }};
};

}  // namespace rankwise::shm
