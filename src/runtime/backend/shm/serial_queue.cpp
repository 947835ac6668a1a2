#include "runtime/backend/shm/lane.hpp"

#include <algorithm>
#include <utility>

namespace rankwise::shm {

Lane::Ticket Lane::post(Job job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  const Ticket ticket = ++posted_;
  lock.unlock();
  standby_.soon();
  return ticket;
}

void Lane::run(Job job) {
  std::unique_lock lock(mutex_);
  const Ticket ticket = ++posted_;
  if (finished_ + 1 == ticket) {
    take_turn(std::move(job), lock);
  } else {
    jobs_.push_back(std::move(job));
  }
  run_through(ticket, lock);
}

void Lane::finish(Ticket ticket) {
  std::unique_lock lock(mutex_);
  run_through(ticket, lock);
}

void Lane::hurry(Ticket ticket) {
  std::unique_lock lock(mutex_);
  hurried_ = std::max(hurried_, ticket);
  if (finished_ < ticket && !running_) {
    lock.unlock();
    standby_.now();
  }
}

bool Lane::await(Ticket ticket, Timeout timeout) {
  hurry(ticket);
  std::unique_lock lock(mutex_);
  return turn_ended_.wait_until(lock, deadline_after(timeout), [&] { return finished_ >= ticket; });
}

Lane::Ticket Lane::last_ticket() {
  const std::scoped_lock lock(mutex_);
  return posted_;
}

void Lane::stop() {
  std::unique_lock lock(mutex_);
  run_through(posted_, lock);
  lock.unlock();
  standby_.stop();
}

void Lane::run_through(Ticket ticket, std::unique_lock<std::mutex>& lock) {
  while (finished_ < ticket) {
    if (running_) {
      turn_ended_.wait(lock);
    } else {
      run_first(lock);
    }
  }
  // The background thread may have come for these while this one was running, and gone again.
  if (!jobs_.empty() && !running_) {
    hurried_ > finished_ ? standby_.now() : standby_.soon();
  }
}

void Lane::run_first(std::unique_lock<std::mutex>& lock) {
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  take_turn(std::move(job), lock);
}

void Lane::take_turn(Job&& job, std::unique_lock<std::mutex>& lock) {
  running_ = true;
  lock.unlock();
  // The job is also destroyed without the lock, since freeing a tensor may wait for Python's.
  std::exchange(job, nullptr)();
  lock.lock();
  running_ = false;
  ++finished_;
  turn_ended_.notify_all();
}

void Lane::run_in_background() {
  std::unique_lock lock(mutex_);
  while (!jobs_.empty() && !running_) {
    run_first(lock);
  }
}

}  // namespace rankwise::shm
