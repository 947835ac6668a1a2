#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "runtime/backend/shm/call.hpp"
#include "runtime/backend/shm/standby.hpp"

namespace rankwise::shm {

/// Runs jobs one at a time, in the order of their arrival: on a thread that waits for one, or else in the background.
/// This is what keeps the collectives of a group in order. Thread-safe. Jobs must not throw.
class Lane {
 public:
  using Job = std::function<void()>;
  using Ticket = std::uint64_t;

  /// The job starts within a millisecond of its turn.
  Ticket post(Job job);

  /// Returns when the job is done.
  void run(Job job);

  /// Returns when that job is done, after running it and those before it unless another thread does.
  void finish(Ticket ticket);

  /// For a caller that wants the job done, and will not do it.
  void hurry(Ticket ticket);

  /// Hurries the job, and returns whether it was done within `timeout`.
  bool await(Ticket ticket, Timeout timeout);

  [[nodiscard]] Ticket last_ticket();

  /// Finishes all jobs and ends the background thread. Later jobs run only on threads that wait for them.
  void stop();

 private:
  void run_through(Ticket ticket, std::unique_lock<std::mutex>& lock);
  void run_first(std::unique_lock<std::mutex>& lock);
  void take_turn(Job&& job, std::unique_lock<std::mutex>& lock);
  void run_in_background();

  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::deque<Job> jobs_;
  Ticket posted_ = 0;
  Ticket finished_ = 0;
  Ticket hurried_ = 0;
  bool running_ = false;
  Standby standby_{[this] { run_in_background(); }};
};

}  // namespace rankwise::shm
