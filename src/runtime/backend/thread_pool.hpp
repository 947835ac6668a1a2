#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace rankwise::rpc {

using Clock = std::chrono::steady_clock;

/// Runs a worker's functions and callbacks, and knows when the worker has nothing left to do. Thread-safe.
///
/// Jobs may wait for one another, so none may wait for a thread. Yet a burst of short jobs must not start a thread for
/// each. So one thread at a time is summoned, and it summons the next if it leaves jobs behind.
class Executor : public std::enable_shared_from_this<Executor> {
 public:
  /// The job must not throw. After `stop` it runs on the caller's thread.
  void post(std::function<void()> job);

  /// The worker counts as busy for as long as the result lives.
  [[nodiscard]] std::shared_ptr<void> occupy();

  /// Waits for a moment when the worker is not busy. Returns how many jobs and occupations it has had until then.
  std::optional<std::uint64_t> await_idle(Clock::time_point deadline);

  [[nodiscard]] bool runs_this_thread();

  /// Waits for all jobs, except the one that calls it.
  void stop();

 private:
  void summon(std::unique_lock<std::mutex>& lock);
  void serve();
  void end_one();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable idle_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::thread> threads_;
  size_t sleepers_ = 0;
  bool summoned_ = false;
  bool stopped_ = false;
  std::uint64_t begun_ = 0;
  std::uint64_t ended_ = 0;
  std::vector<std::thread::id> ids_;  ///< Outlasts `threads_`, which `stop` empties first.
};

}  // namespace rankwise::rpc
