#include "runtime/backend/shm/serial_queue.hpp"

#include <algorithm>
#include <utility>

namespace rankwise::runtime {

SerialQueue::Ticket SerialQueue::post(Job job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  const Ticket ticket = ++posted_;
  lock.unlock();
  progress_thread_.schedule();
  return ticket;
}

void SerialQueue::run(Job job) {
  std::unique_lock lock(mutex_);
  const Ticket ticket = ++posted_;
  if (finished_ + 1 == ticket) {
    run_job(std::move(job), lock);
  } else {
    jobs_.push_back(std::move(job));
  }
  run_through(ticket, lock);
}

void SerialQueue::finish(Ticket ticket) {
  std::unique_lock lock(mutex_);
  run_through(ticket, lock);
}

void SerialQueue::expedite(Ticket ticket) {
  std::unique_lock lock(mutex_);
  expedited_ = std::max(expedited_, ticket);
  if (finished_ < ticket && !running_) {
    lock.unlock();
    progress_thread_.wake();
  }
}

bool SerialQueue::await(Ticket ticket, Timeout timeout) {
  expedite(ticket);
  std::unique_lock lock(mutex_);
  return job_ended_.wait_until(lock, deadline_after(timeout), [&] { return finished_ >= ticket; });
}

SerialQueue::Ticket SerialQueue::last_ticket() {
  const std::scoped_lock lock(mutex_);
  return posted_;
}

void SerialQueue::stop() {
  std::unique_lock lock(mutex_);
  run_through(posted_, lock);
  lock.unlock();
  progress_thread_.stop();
}

void SerialQueue::run_through(Ticket ticket, std::unique_lock<std::mutex>& lock) {
  while (finished_ < ticket) {
    if (running_) {
      job_ended_.wait(lock);
    } else {
      run_first(lock);
    }
  }
  // The progress thread may have woken for these jobs while this thread was running one, and gone back to sleep.
  if (!jobs_.empty() && !running_) {
    expedited_ > finished_ ? progress_thread_.wake() : progress_thread_.schedule();
  }
}

void SerialQueue::run_first(std::unique_lock<std::mutex>& lock) {
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  run_job(std::move(job), lock);
}

void SerialQueue::run_job(Job&& job, std::unique_lock<std::mutex>& lock) {
  running_ = true;
  lock.unlock();
  // The job is also destroyed without the lock, since freeing a tensor may wait for the GIL.
  std::exchange(job, nullptr)();
  lock.lock();
  running_ = false;
  ++finished_;
  job_ended_.notify_all();
}

void SerialQueue::run_in_background() {
  std::unique_lock lock(mutex_);
  while (!jobs_.empty() && !running_) {
    run_first(lock);
  }
}

}  // namespace rankwise::runtime
