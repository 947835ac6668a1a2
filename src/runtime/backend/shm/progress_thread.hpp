#pragma once

#include <mutex>
#include <thread>

#include "runtime/backend/shm/event_count.hpp"

namespace rankwise::runtime {

/// A thread that runs a task unless the thread that scheduled it does the work first. Thread-safe.
///
/// Most asynchronous calls are waited for at once, and waking a thread costs ten times as much as a small call. So
/// while calls keep coming the thread polls, twice a millisecond. When they stop, it sleeps until it is woken.
class ProgressThread {
 public:
  /// The thread starts when it is first needed. `task` must be harmless when there is nothing to do.
  explicit ProgressThread(std::function<void()> task) : task_(std::move(task)) {}
  ~ProgressThread() { stop(); }

  /// The task will run within a millisecond.
  void schedule() {
    // The thread clears `polling_` and then reads `scheduled_`, so one of the two sees the other's store.
    scheduled_.store(true);
    if (!polling_.load()) {
      wake();
    }
  }

  /// The task will run at once.
  void wake() {
    {
      const std::scoped_lock lock(thread_mutex_);
      if (!thread_.joinable() && !stopped_.load()) {
        thread_ = std::thread([this] { run(); });
      }
    }
    polling_.store(true);
    urgent_.store(true);
    event_.notify();
  }

  /// Waits for a running task. None runs afterwards.
  void stop() {
    std::thread ending;
    {
      const std::scoped_lock lock(thread_mutex_);
      stopped_.store(true);
      ending = std::move(thread_);
    }
    event_.notify();
    if (ending.joinable()) {
      ending.join();
    }
  }

 private:
  static constexpr std::chrono::microseconds kPollInterval{500};
  static constexpr int kIdlePolls = 10;

  void run() {
    for (int idle = 0; !stopped_.load();) {
      const bool urgent = urgent_.exchange(false);
      if (scheduled_.exchange(false) || urgent) {
        idle = 0;
        polling_.store(true);
        task_();
      }
      if (++idle <= kIdlePolls) {
        event_.sleep_unless([&] { return urgent_.load() || stopped_.load(); }, kPollInterval);
      } else {
        polling_.store(false);
        event_.sleep_unless([&] { return scheduled_.load() || urgent_.load() || stopped_.load(); },
                            std::chrono::hours(1));
      }
    }
  }

  std::function<void()> task_;
  std::atomic<bool> scheduled_{false};
  std::atomic<bool> urgent_{false};
  std::atomic<bool> polling_{false};
  std::atomic<bool> stopped_{false};
  EventCount event_;
  std::mutex thread_mutex_;
  std::thread thread_;
};

}  // namespace rankwise::runtime
