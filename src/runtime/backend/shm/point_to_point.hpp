#pragma once

#include <map>

#include "runtime/backend/shm/connection.hpp"
#include "runtime/backend/shm/progress_thread.hpp"

namespace rankwise::runtime {

/// Sends and receives in shared memory. Thread-safe, and independent of the group's collectives.
///
/// Messages with the same sender, receiver and tag arrive in order. A send ends only once a receive has matched it. Any
/// thread that waits advances all transfers, and the progress thread does so when none waits.
class PointToPoint {
 public:
  explicit PointToPoint(const Liveness& liveness) : liveness_(liveness) {}

  /// The request's bytes must stay valid until the completion has been called.
  TransferPtr post(const TransferRequest& request, Completion completion);

  /// Returns after the completion. `timeout` overrides the request's.
  void finish(const TransferPtr& transfer, std::optional<Timeout> timeout = std::nullopt);

  /// Starts the timeout and wakes the progress thread, for a caller that will not wait.
  void expedite(const TransferPtr& transfer);

  /// Waits no longer than `timeout` for the sends so far to end.
  void drain(Timeout timeout);

  /// Fails all transfers and ends the progress thread. Call it after Liveness::leave.
  void stop();

 private:
  Connection& connection(int peer) { return connections_.try_emplace(peer, liveness_, peer, queues_).first->second; }

  [[nodiscard]] EventCount& event() const { return liveness_.segment().status(liveness_.members().rank).p2p_event; }

  template <typename Done>
  void progress_until(const Done& done, bool may_spin);
  void progress_in_background();
  bool step();
  bool step_connections();
  void fail_stalled();
  void fail_disconnected();
  void fail_timed_out();
  void fail_connection(int peer, const std::function<PeerError(Operation)>& error);
  void fail_unmatched(const std::function<std::optional<PeerError>(const Transfer&)>& error_for);
  bool complete_ended(std::unique_lock<std::mutex>& lock);
  void start_timeout(Transfer& transfer, std::optional<Timeout> timeout);
  std::unique_lock<std::mutex> acquire_lock();

  const Liveness& liveness_;
  std::mutex mutex_;
  TransferQueues queues_;
  std::map<int, Connection> connections_;  ///< Made on first use, so that unused pipes take no pages.
  std::atomic<int> pending_{0};
  std::atomic<int> pending_sends_{0};
  std::atomic<int> waiters_{0};
  std::atomic<int> lock_waiters_{0};  ///< Threads blocked on the mutex, to which a polling thread yields.
  ProgressThread progress_thread_{[this] { progress_in_background(); }};
};

}  // namespace rankwise::runtime
