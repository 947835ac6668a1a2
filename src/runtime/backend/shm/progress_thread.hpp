#pragma once

#include <atomic>
#include <functional>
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
  void schedule();

  /// The task will run at once.
  void wake();

  /// Waits for a running task. None runs afterwards.
  void stop();

 private:
  void run();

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
