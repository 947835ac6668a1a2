#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "runtime/backend/shm/doorbell.hpp"

namespace rankwise::shm {

/// A thread that does a chore if the thread that asked for it does not get there first.
///
/// Most asynchronous calls are waited for at once, and waking a thread costs ten times as much as a small call. So
/// while calls keep coming the thread looks by itself, twice a millisecond. Then it sleeps until it is needed.
/// Thread-safe.
class Standby {
 public:
  /// The thread starts when it is first needed. `chore` must do no harm when there is nothing to do.
  explicit Standby(std::function<void()> chore) : chore_(std::move(chore)) {}
  Standby(const Standby&) = delete;
  Standby& operator=(const Standby&) = delete;
  ~Standby() { stop(); }

  /// The chore will run within a millisecond.
  void soon();

  /// The chore will run at once.
  void now();

  /// Waits for a running chore. None runs afterwards.
  void stop();

 private:
  void run();

  std::function<void()> chore_;
  std::atomic<bool> asked_{false};
  std::atomic<bool> urgent_{false};
  std::atomic<bool> looking_{false};
  std::atomic<bool> stopped_{false};
  Doorbell bell_;
  std::mutex thread_mutex_;
  std::thread thread_;
};

}  // namespace rankwise::shm
