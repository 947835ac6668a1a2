#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <utility>

#include "runtime/backend/shm/progress_thread.hpp"

namespace rankwise::runtime {

/// Runs jobs one at a time, in the order of their arrival: on a thread that waits for one, or else on the progress
/// thread. This keeps the collectives of a group in order. Thread-safe. Jobs must not throw.
class SerialQueue {
 public:
  using Job = std::function<void()>;
  using Ticket = std::uint64_t;

  /// The job starts within a millisecond of the end of the job before it.
  Ticket post(Job job) {
    std::unique_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    const Ticket ticket = ++posted_;
    lock.unlock();
    progress_thread_.schedule();
    return ticket;
  }

  /// Returns when the job is done.
  void run(Job job) {
    std::unique_lock lock(mutex_);
    const Ticket ticket = ++posted_;
    if (finished_ + 1 == ticket) {
      run_job(std::move(job), lock);
    } else {
      jobs_.push_back(std::move(job));
    }
    run_through(ticket, lock);
  }

  /// Returns when the ticket's job is done. Runs it and the jobs before it, unless another thread does.
  void finish(Ticket ticket) {
    std::unique_lock lock(mutex_);
    run_through(ticket, lock);
  }

  /// Wakes the progress thread for the job, for a caller that will not run it.
  void expedite(Ticket ticket) {
    std::unique_lock lock(mutex_);
    expedited_ = std::max(expedited_, ticket);
    if (finished_ < ticket && !running_) {
      lock.unlock();
      progress_thread_.wake();
    }
  }

  /// Expedites the job, and returns whether it was done within `timeout`.
  bool await(Ticket ticket, Timeout timeout) {
    expedite(ticket);
    std::unique_lock lock(mutex_);
    return job_ended_.wait_until(lock, deadline_after(timeout), [&] { return finished_ >= ticket; });
  }

  [[nodiscard]] Ticket last_ticket() {
    const std::scoped_lock lock(mutex_);
    return posted_;
  }

  /// Finishes all jobs and ends the progress thread. Later jobs run only on threads that wait for them.
  void stop() {
    std::unique_lock lock(mutex_);
    run_through(posted_, lock);
    lock.unlock();
    progress_thread_.stop();
  }

 private:
  void run_through(Ticket ticket, std::unique_lock<std::mutex>& lock) {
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

  void run_first(std::unique_lock<std::mutex>& lock) {
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    run_job(std::move(job), lock);
  }

  void run_job(Job&& job, std::unique_lock<std::mutex>& lock) {
    running_ = true;
    lock.unlock();
    // The job is also destroyed without the lock, since freeing a tensor may wait for the GIL.
    std::exchange(job, nullptr)();
    lock.lock();
    running_ = false;
    ++finished_;
    job_ended_.notify_all();
  }

  void run_in_background() {
    std::unique_lock lock(mutex_);
    while (!jobs_.empty() && !running_) {
      run_first(lock);
    }
  }

  std::mutex mutex_;
  std::condition_variable job_ended_;
  std::deque<Job> jobs_;
  Ticket posted_ = 0;
  Ticket finished_ = 0;
  Ticket expedited_ = 0;
  bool running_ = false;
  ProgressThread progress_thread_{[this] { run_in_background(); }};
};

}  // namespace rankwise::runtime
