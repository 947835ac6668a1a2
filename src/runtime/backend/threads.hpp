#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/backend/engine.hpp"

namespace rankwise::comm {

/// Threads for jobs that may block on one another. It grows so that no job waits for a thread. Thread-safe.
class Threads : public std::enable_shared_from_this<Threads> {
 public:
  /// The job must not throw. After `stop` it runs on the caller's thread.
  void post(std::function<void()> job);

  /// Waits for all jobs, except the one that calls it. The threads keep this object alive until then.
  void stop();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  bool stopped_ = false;
};

/// An errand that is one blocking function. It runs once: on the first thread that waits, or else on one of `threads`.
std::shared_ptr<Errand> deferred(const std::shared_ptr<Threads>& threads,
                                 std::function<void(std::optional<Timeout>)> finish);

}  // namespace rankwise::comm
