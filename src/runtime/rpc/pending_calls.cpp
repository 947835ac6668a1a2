#include "runtime/rpc/pending_calls.hpp"

#include <fmt/format.h>

namespace rankwise::runtime {

PendingCalls::PendingCalls(const WorkerDirectory& directory)
    : directory_(directory), losses_(directory.size()), timer_([this] { run_timer(); }) {}

PendingCalls::~PendingCalls() {
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_one();
  timer_.join();
}

std::optional<std::uint64_t> PendingCalls::add(PendingCall call) {
  call.deadline = deadline_after(call.timeout);
  std::unique_lock lock(mutex_);
  if (const std::string loss = losses_[call.callee]; !loss.empty()) {
    lock.unlock();
    fail(call, RemoteError::Cause::kLost, loss);
    return std::nullopt;
  }
  if (call.deadline < wake_time_) {
    wake_time_ = call.deadline;
    changed_.notify_one();
  }
  deadlines_.emplace(call.deadline, ++numbers_);
  calls_.emplace(numbers_, std::move(call));
  return numbers_;
}

PendingCall PendingCalls::extract(std::map<std::uint64_t, PendingCall>::iterator place) {
  deadlines_.erase({place->second.deadline, place->first});
  return std::move(calls_.extract(place).mapped());
}

std::optional<PendingCall> PendingCalls::take(std::uint64_t number, int callee) {
  const std::scoped_lock lock(mutex_);
  const auto found = calls_.find(number);
  return found == calls_.end() || found->second.callee != callee ? std::nullopt : std::optional(extract(found));
}

void PendingCalls::lose(int callee, const std::string& how) {
  std::vector<PendingCall> lost;
  std::unique_lock lock(mutex_);
  if (losses_[callee].empty()) {
    losses_[callee] = how;
  }
  for (auto next = calls_.begin(); next != calls_.end();) {
    if (const auto place = next++; place->second.callee == callee) {
      lost.push_back(extract(place));
    }
  }
  lock.unlock();
  for (const PendingCall& call : lost) {
    fail(call, RemoteError::Cause::kLost, how);
  }
}

std::optional<int> PendingCalls::awaited() {
  const std::scoped_lock lock(mutex_);
  return calls_.empty() ? std::nullopt : std::optional(calls_.begin()->second.callee);
}

void PendingCalls::fail(const PendingCall& call, RemoteError::Cause cause, std::string_view text) const {
  call.state->fail(
      std::make_exception_ptr(RemoteError(cause, directory_.names()[call.callee],
                                          fmt::format("{}: {}", directory_.where(call.function, call.callee), text))));
}

void PendingCalls::run_timer() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const Clock::time_point now = Clock::now();
    if (deadlines_.empty() || deadlines_.begin()->first > now) {
      // The wake time stays set after its call has ended. Otherwise every call would have to wake this thread.
      if (wake_time_ <= now) {
        wake_time_ = deadlines_.empty() ? now + std::chrono::hours(1) : deadlines_.begin()->first;
      }
      changed_.wait_until(lock, Clock::time_point(wake_time_));
      continue;
    }
    {
      const PendingCall call = extract(calls_.find(deadlines_.begin()->second));
      lock.unlock();
      const int callee = directory_.members().in_job[call.callee];
      fail(call, RemoteError::Cause::kTimeout,
           failure::describe(failure::PeerTimeout{call.timeout, {callee}, {}, "; the function may still run"}));
    }
    lock.lock();
  }
}

}  // namespace rankwise::runtime
