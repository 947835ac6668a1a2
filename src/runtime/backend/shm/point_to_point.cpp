#include "runtime/backend/shm/point_to_point.hpp"

namespace rankwise::runtime {

std::unique_lock<std::mutex> PointToPoint::acquire_lock() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    ++lock_waiters_;
    lock.lock();
    --lock_waiters_;
  }
  return lock;
}

TransferPtr PointToPoint::post(const TransferRequest& request, Completion completion) {
  auto transfer = std::make_shared<Transfer>();
  transfer->request = request;
  transfer->completion = std::move(completion);
  const bool sends = request.call.operation == Operation::kSend;
  const bool from_any = request.peer == kAnySource;

  std::unique_lock lock = acquire_lock();
  ++pending_;
  pending_sends_ += sends ? 1 : 0;
  if (liveness_.has_left()) {
    transfer->error = std::make_exception_ptr(group_closed(liveness_.members(), request.call.operation));
    queues_.ended.push_back(transfer);
  } else if (sends) {
    connection(request.peer).send(transfer);
  } else {
    const int end = from_any ? liveness_.members().size() : request.peer + 1;
    int peer = from_any ? 0 : request.peer;
    while (peer < end && !connection(peer).match_unexpected(transfer)) {
      ++peer;
    }
    if (peer == end) {
      queues_.receives.push_back(transfer);
    }
  }
  // This step completes a small message. For a larger one, a sleeping thread of this rank must be woken.
  step_connections();
  complete_ended(lock);
  if (!transfer->finished.load()) {
    event().notify();
    progress_thread_.schedule();
  }
  return transfer;
}

void PointToPoint::start_timeout(Transfer& transfer, std::optional<Timeout> timeout) {
  const std::unique_lock lock = acquire_lock();
  transfer.request.timeout = timeout.value_or(transfer.request.timeout);
  transfer.deadline = deadline_after(transfer.request.timeout);
}

void PointToPoint::finish(const TransferPtr& transfer, std::optional<Timeout> timeout) {
  if (transfer->finished.load()) {
    return;
  }
  start_timeout(*transfer, timeout);
  ++waiters_;
  progress_until([&] { return transfer->finished.load(); }, true);
  --waiters_;
  if (pending_.load() > 0) {
    progress_thread_.schedule();
  }
}

void PointToPoint::expedite(const TransferPtr& transfer) {
  start_timeout(*transfer, std::nullopt);
  progress_thread_.wake();
}

void PointToPoint::drain(Timeout timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  progress_until([&] { return pending_sends_.load() == 0 || Clock::now() >= deadline; }, true);
}

void PointToPoint::stop() {
  progress_until([&] { return pending_.load() == 0; }, false);
  progress_thread_.stop();
}

/// Without `may_spin`, a thread spins only once data has moved, since its rank is busy with other work.
template <typename Done>
void PointToPoint::progress_until(const Done& done, bool may_spin) {
  Spin spin(liveness_.oversubscribed());
  bool noted = false;
  while (!done()) {
    if (lock_waiters_.load() > 0) {
      sched_yield();
    } else if (step()) {
      spin = Spin(liveness_.oversubscribed());
      may_spin = true;
    } else if (!may_spin || !spin.again()) {
      fail_stalled();
      noted = true;
      event().sleep_unless([&] { return step() || done(); }, kLivenessPeriod);
    }
  }
  if (noted) {
    liveness_.note_waiting_for(std::nullopt);
  }
}

void PointToPoint::progress_in_background() {
  progress_until([&] { return pending_.load() == 0 || waiters_.load() > 0; }, false);
}

bool PointToPoint::step() {
  std::unique_lock lock = acquire_lock();
  const bool moved = step_connections();
  return complete_ended(lock) || moved;
}

bool PointToPoint::step_connections() {
  bool moved = false;
  for (auto& [peer, each] : connections_) {
    moved = each.step() || moved;
  }
  return moved;
}

bool PointToPoint::complete_ended(std::unique_lock<std::mutex>& lock) {
  std::vector<TransferPtr> ended;
  ended.swap(queues_.ended);
  lock.unlock();
  for (const TransferPtr& transfer : ended) {
    if (!transfer->error) {
      liveness_.clear_blame();
    }
    std::exchange(transfer->completion, nullptr)(transfer->request.peer, transfer->error);
    transfer->finished.store(true);
    pending_sends_ -= transfer->request.call.operation == Operation::kSend ? 1 : 0;
    --pending_;
  }
  if (!ended.empty()) {
    event().notify();
  }
  return !ended.empty();
}

void PointToPoint::fail_connection(int peer, const std::function<PeerError(Operation)>& error) {
  connection(peer).abort(error);
  fail_unmatched([&](const Transfer& receive) {
    return receive.request.peer == peer ? std::optional(error(Operation::kReceive)) : std::nullopt;
  });
}

void PointToPoint::fail_unmatched(const std::function<std::optional<PeerError>(const Transfer&)>& error_for) {
  queues_.receives.remove_if([&](const TransferPtr& receive) {
    const std::optional<PeerError> error = error_for(*receive);
    if (error) {
      receive->error = std::make_exception_ptr(*error);
      queues_.ended.push_back(receive);
    }
    return error.has_value();
  });
}

void PointToPoint::fail_stalled() {
  std::unique_lock lock = acquire_lock();
  fail_disconnected();
  fail_timed_out();
  complete_ended(lock);
}

void PointToPoint::fail_disconnected() {
  const Members& members = liveness_.members();
  const bool closed = liveness_.has_left();
  std::vector<int> gone;
  bool deaths = false;
  for (const auto& [peer, each] : connections_) {
    if (closed || each.is_aborted() || each.is_aborted_by_peer() || liveness_.is_gone(peer)) {
      gone.push_back(peer);
      deaths = deaths || liveness_.state_of(peer) == RankState::kDead;
    }
  }
  const auto error = [&](Operation operation, std::span<const int> peers) {
    return closed ? group_closed(members, operation) : liveness_.lost_error(operation, peers);
  };
  for (const int peer : gone) {
    // The peer's last writes are read only now, after it was seen to be gone, so that none is missed.
    while (connection(peer).step()) {
    }
    fail_connection(peer, [&](Operation operation) { return error(operation, {&peer, 1}); });
  }
  if (closed || deaths || (!gone.empty() && std::ssize(gone) >= members.size() - 1)) {
    fail_unmatched([&](const Transfer& receive) {
      return receive.request.peer == kAnySource ? std::optional(error(Operation::kReceive, gone)) : std::nullopt;
    });
  }
}

void PointToPoint::fail_timed_out() {
  const Clock::time_point now = Clock::now();
  const auto is_overdue = [&](const Transfer& transfer) {
    if (transfer.deadline != Clock::time_point::max()) {
      liveness_.note_waiting_for(transfer.request.peer);
    }
    return now >= transfer.deadline;
  };
  const auto error = [&](Operation operation, const TransferRequest& request) {
    return request.peer == kAnySource
               ? timed_out(liveness_.members(), operation, {.timeout = request.timeout, .detail = "any rank"})
               : liveness_.timeout_error(operation, request.timeout, {&request.peer, 1});
  };
  fail_unmatched([&](const Transfer& receive) {
    return is_overdue(receive) ? std::optional(error(Operation::kReceive, receive.request)) : std::nullopt;
  });
  // A transfer that has begun cannot be cancelled, so its timeout ends all traffic with that peer.
  for (const auto& [peer, each] : connections_) {
    for (const TransferPtr& transfer : each.transfers()) {
      if (is_overdue(*transfer)) {
        fail_connection(peer, [&](Operation operation) { return error(operation, transfer->request); });
        break;
      }
    }
  }
}

}  // namespace rankwise::runtime
