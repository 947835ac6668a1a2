#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime/backend/shm/call.hpp"

namespace rankwise::runtime {

/// Runs jobs that may block on one another, and knows when it is idle. Thread-safe.
///
/// The pool grows so that no job waits for a thread, yet a burst of short jobs must not start a thread for each. So one
/// thread at a time is woken, and it wakes the next if jobs remain.
class ThreadPool : public std::enable_shared_from_this<ThreadPool> {
 public:
  /// The job must not throw. After `stop` it runs on the caller's thread.
  void post(std::function<void()> job);

  /// The pool counts as busy for as long as the returned token lives.
  [[nodiscard]] std::shared_ptr<void> keep_busy();

  /// Waits until the pool is idle. Returns how many jobs and tokens it has had, or nothing at the deadline.
  std::optional<std::uint64_t> await_idle(Clock::time_point deadline);

  [[nodiscard]] bool owns_current_thread();

  /// Waits for all jobs, except the one that calls it. Until then the threads keep the pool alive.
  void stop();

 private:
  void wake_thread(std::unique_lock<std::mutex>& lock);
  void serve();
  void end_one();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::thread> threads_;
  size_t sleepers_ = 0;
  bool is_waking_ = false;
  bool stopped_ = false;
  std::uint64_t begun_ = 0;
  std::uint64_t ended_ = 0;
  std::vector<std::thread::id> ids_;  ///< Outlasts `threads_`, which `stop` empties first.
};

}  // namespace rankwise::runtime
