#include "runtime/backend/shm/mailbox.hpp"

#include <algorithm>

namespace rankwise::shm {

std::unique_lock<std::mutex> Mailbox::enter() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    ++knocking_;
    lock.lock();
    --knocking_;
  }
  return lock;
}

Route& Mailbox::route(int peer) { return routes_.try_emplace(peer, seat_, peer, desk_).first->second; }

TransferPtr Mailbox::post(const Letter& letter, Completion completion) {
  auto transfer = std::make_shared<Transfer>();
  transfer->letter = letter;
  transfer->completion = std::move(completion);
  const bool sends = letter.call.operation == Operation::kSend;
  const bool from_any = letter.peer == kAnySource;

  std::unique_lock lock = enter();
  ++pending_;
  pending_sends_ += sends ? 1 : 0;
  if (seat_.has_left()) {
    transfer->error = std::make_exception_ptr(group_closed(seat_.members(), letter.call.operation));
    desk_.ended.push_back(transfer);
  } else if (sends) {
    route(letter.peer).send(transfer);
  } else {
    const int end = from_any ? seat_.members().size() : letter.peer + 1;
    int peer = from_any ? 0 : letter.peer;
    while (peer < end && !route(peer).claim(transfer)) {
      ++peer;
    }
    if (peer == end) {
      desk_.receives.push_back(transfer);
    }
  }
  // A small message needs no more than this step. A sleeping thread of this rank must learn of a larger one.
  step_routes();
  complete_ended(lock);
  if (!transfer->finished.load()) {
    bell().ring();
    standby_.soon();
  }
  return transfer;
}

void Mailbox::start_clock(Transfer& transfer, std::optional<Timeout> timeout) {
  const std::unique_lock lock = enter();
  transfer.letter.timeout = timeout.value_or(transfer.letter.timeout);
  transfer.deadline = deadline_after(transfer.letter.timeout);
}

void Mailbox::finish(const TransferPtr& transfer, std::optional<Timeout> timeout) {
  if (transfer->finished.load()) {
    return;
  }
  start_clock(*transfer, timeout);
  ++waiters_;
  move_until([&] { return transfer->finished.load(); }, true);
  --waiters_;
  if (pending_.load() > 0) {
    standby_.soon();
  }
}

void Mailbox::hurry(const TransferPtr& transfer) {
  start_clock(*transfer, std::nullopt);
  standby_.now();
}

void Mailbox::drain(Timeout timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  move_until([&] { return pending_sends_.load() == 0 || Clock::now() >= deadline; }, true);
}

void Mailbox::stop() {
  move_until([&] { return pending_.load() == 0; }, false);
  standby_.stop();
}

/// A thread that is not `patient` spins only in the middle of a transfer, since its rank is busy with other work.
template <typename Done>
void Mailbox::move_until(const Done& done, bool patient) {
  Spin spin(seat_.crowded());
  bool noted = false;
  while (!done()) {
    if (knocking_.load() > 0) {
      sched_yield();
    } else if (step()) {
      spin = Spin(seat_.crowded());
      patient = true;
    } else if (!patient || !spin.again()) {
      fail_hopeless();
      noted = true;
      bell().sleep_unless([&] { return step() || done(); }, kWatchPeriod);
    }
  }
  if (noted) {
    seat_.note_waiting_for(std::nullopt);
  }
}

void Mailbox::move_in_background() {
  move_until([&] { return pending_.load() == 0 || waiters_.load() > 0; }, false);
}

bool Mailbox::step() {
  std::unique_lock lock = enter();
  const bool moved = step_routes();
  return complete_ended(lock) || moved;
}

bool Mailbox::step_routes() {
  bool moved = false;
  for (auto& [peer, each] : routes_) {
    moved = each.step() || moved;
  }
  return moved;
}

bool Mailbox::complete_ended(std::unique_lock<std::mutex>& lock) {
  std::vector<TransferPtr> ended;
  ended.swap(desk_.ended);
  lock.unlock();
  for (const TransferPtr& transfer : ended) {
    if (!transfer->error) {
      seat_.carry_on();
    }
    std::exchange(transfer->completion, nullptr)(transfer->letter.peer, transfer->error);
    transfer->finished.store(true);
    pending_sends_ -= transfer->letter.call.operation == Operation::kSend ? 1 : 0;
    --pending_;
  }
  if (!ended.empty()) {
    bell().ring();
  }
  return !ended.empty();
}

void Mailbox::fail_route(int peer, const std::function<PeerError(Operation)>& error) {
  route(peer).cut(error);
  fail_unmatched([&](const Transfer& receive) {
    return receive.letter.peer == peer ? std::optional(error(Operation::kReceive)) : std::nullopt;
  });
}

void Mailbox::fail_unmatched(const std::function<std::optional<PeerError>(const Transfer&)>& verdict) {
  desk_.receives.remove_if([&](const TransferPtr& receive) {
    const std::optional<PeerError> error = verdict(*receive);
    if (error) {
      receive->error = std::make_exception_ptr(*error);
      desk_.ended.push_back(receive);
    }
    return error.has_value();
  });
}

void Mailbox::fail_hopeless() {
  std::unique_lock lock = enter();
  fail_orphans();
  fail_overdue();
  complete_ended(lock);
}

void Mailbox::fail_orphans() {
  const Members& members = seat_.members();
  const bool closed = seat_.has_left();
  std::vector<int> gone;
  bool deaths = false;
  for (const auto& [peer, each] : routes_) {
    if (closed || each.is_cut() || each.is_cut_by_peer() || seat_.is_gone(peer)) {
      gone.push_back(peer);
      deaths = deaths || seat_.state_of(peer) == State::kDead;
    }
  }
  const auto error = [&](Operation operation, std::span<const int> peers) {
    return closed ? group_closed(members, operation) : seat_.lost(operation, peers);
  };
  for (const int peer : gone) {
    // What it wrote before it went must be read, and after it was seen to be gone.
    while (route(peer).step()) {
    }
    fail_route(peer, [&](Operation operation) { return error(operation, {&peer, 1}); });
  }
  if (closed || deaths || (!gone.empty() && std::ssize(gone) >= members.size() - 1)) {
    fail_unmatched([&](const Transfer& receive) {
      return receive.letter.peer == kAnySource ? std::optional(error(Operation::kReceive, gone)) : std::nullopt;
    });
  }
}

void Mailbox::fail_overdue() {
  const Clock::time_point now = Clock::now();
  const auto is_overdue = [&](const Transfer& transfer) {
    if (transfer.deadline != Clock::time_point::max()) {
      seat_.note_waiting_for(transfer.letter.peer);
    }
    return now >= transfer.deadline;
  };
  const auto error = [&](Operation operation, const Letter& letter) {
    return letter.peer == kAnySource ? timed_out(seat_.members(), operation, letter.timeout, "any rank")
                                     : seat_.late(operation, letter.timeout, {&letter.peer, 1});
  };
  fail_unmatched([&](const Transfer& receive) {
    return is_overdue(receive) ? std::optional(error(Operation::kReceive, receive.letter)) : std::nullopt;
  });
  // A transfer that has begun cannot be taken back, so its timeout ends all traffic with that peer.
  for (const auto& [peer, each] : routes_) {
    for (const TransferPtr& transfer : each.transfers()) {
      if (is_overdue(*transfer)) {
        fail_route(peer, [&](Operation operation) { return error(operation, transfer->letter); });
        break;
      }
    }
  }
}

}  // namespace rankwise::shm
