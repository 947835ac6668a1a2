#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "runtime/backend/shm/call.hpp"
#include "runtime/backend/shm/progress_thread.hpp"

namespace rankwise::runtime {

/// Runs jobs one at a time, in the order of their arrival: on a thread that waits for one, or else on the progress
/// thread. This keeps the collectives of a group in order. Thread-safe. Jobs must not throw.
class SerialQueue {
 public:
  using Job = std::function<void()>;
  using Ticket = std::uint64_t;

  /// The job starts within a millisecond of the end of the job before it.
  Ticket post(Job job);

  void run(Job job);  ///< Returns when the job is done.

  /// Returns when the ticket's job is done. Runs it and the jobs before it, unless another thread does.
  void finish(Ticket ticket);

  /// Wakes the progress thread for the job, for a caller that will not run it.
  void expedite(Ticket ticket);

  /// Expedites the job, and returns whether it was done within `timeout`.
  bool await(Ticket ticket, Timeout timeout);

  [[nodiscard]] Ticket last_ticket();

  /// Finishes all jobs and ends the progress thread. Later jobs run only on threads that wait for them.
  void stop();

 private:
  void run_through(Ticket ticket, std::unique_lock<std::mutex>& lock);
  void run_first(std::unique_lock<std::mutex>& lock);
  void run_job(Job&& job, std::unique_lock<std::mutex>& lock);
  void run_in_background();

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
