#include "runtime/backend/shm/progress_thread.hpp"

namespace rankwise::runtime {
namespace {

constexpr std::chrono::microseconds kPollInterval{500};
constexpr int kIdlePolls = 10;

}  // namespace

void ProgressThread::schedule() {
  // The thread clears `polling_` and then reads `scheduled_`, so one of the two sees the other's store.
  scheduled_.store(true);
  if (!polling_.load()) {
    wake();
  }
}

void ProgressThread::wake() {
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

void ProgressThread::stop() {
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

void ProgressThread::run() {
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

}  // namespace rankwise::runtime
