#include "runtime/rpc/calls.hpp"

#include <fmt/format.h>

#include "runtime/backend/shm/doorbell.hpp"

namespace rankwise::rpc {

Calls::Calls(const Roster& roster) : roster_(roster), losses_(roster.size()), timer_([this] { keep_time(); }) {}

Calls::~Calls() {
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_one();
  timer_.join();
}

std::optional<std::uint64_t> Calls::add(Call call) {
  call.deadline = shm::deadline_after(call.timeout);
  std::unique_lock lock(mutex_);
  if (const std::string loss = losses_[call.callee]; !loss.empty()) {
    lock.unlock();
    fail(call, RemoteError::Cause::kLost, loss);
    return std::nullopt;
  }
  if (call.deadline < alarm_) {
    alarm_ = call.deadline;
    changed_.notify_one();
  }
  deadlines_.emplace(call.deadline, ++numbers_);
  calls_.emplace(numbers_, std::move(call));
  return numbers_;
}

Call Calls::extract(std::map<std::uint64_t, Call>::iterator place) {
  deadlines_.erase({place->second.deadline, place->first});
  return std::move(calls_.extract(place).mapped());
}

std::optional<Call> Calls::take(std::uint64_t number, int callee) {
  const std::scoped_lock lock(mutex_);
  const auto found = calls_.find(number);
  return found == calls_.end() || found->second.callee != callee ? std::nullopt : std::optional(extract(found));
}

void Calls::lose(int callee, const std::string& how) {
  std::vector<Call> lost;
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
  for (const Call& call : lost) {
    fail(call, RemoteError::Cause::kLost, how);
  }
}

std::optional<int> Calls::awaited() {
  const std::scoped_lock lock(mutex_);
  return calls_.empty() ? std::nullopt : std::optional(calls_.begin()->second.callee);
}

void Calls::fail(const Call& call, RemoteError::Cause cause, std::string_view text) const {
  call.outcome->fail(std::make_exception_ptr(RemoteError(
      cause, roster_.names()[call.callee], fmt::format("{}: {}", roster_.where(call.function, call.callee), text))));
}

void Calls::keep_time() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const Clock::time_point now = Clock::now();
    if (deadlines_.empty() || deadlines_.begin()->first > now) {
      // An alarm stays set after its call has ended. Otherwise every call would have to wake this thread.
      if (alarm_ <= now) {
        alarm_ = deadlines_.empty() ? now + std::chrono::hours(1) : deadlines_.begin()->first;
      }
      changed_.wait_until(lock, Clock::time_point(alarm_));
      continue;
    }
    {
      const Call call = extract(calls_.find(deadlines_.begin()->second));
      lock.unlock();
      fail(call, RemoteError::Cause::kTimeout,
           fmt::format("timed out after {:g} s waiting for {}; the function may still run",
                       std::chrono::duration<double>(call.timeout).count(), roster_.members().name(call.callee)));
    }
    lock.lock();
  }
}

}  // namespace rankwise::rpc
