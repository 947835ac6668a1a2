#include "runtime/backend/shm/standby.hpp"

namespace rankwise::shm {
namespace {

constexpr std::chrono::microseconds kGlance{500};
constexpr int kIdleGlances = 10;

}  // namespace

void Standby::soon() {
  // The thread clears `looking_` and then reads `asked_`, so one of the two sees the other's store.
  asked_.store(true);
  if (!looking_.load()) {
    now();
  }
}

void Standby::now() {
  {
    const std::scoped_lock lock(thread_mutex_);
    if (!thread_.joinable() && !stopped_.load()) {
      thread_ = std::thread([this] { run(); });
    }
  }
  looking_.store(true);
  urgent_.store(true);
  bell_.ring();
}

void Standby::stop() {
  std::thread ending;
  {
    const std::scoped_lock lock(thread_mutex_);
    stopped_.store(true);
    ending = std::move(thread_);
  }
  bell_.ring();
  if (ending.joinable()) {
    ending.join();
  }
}

void Standby::run() {
  for (int idle = 0; !stopped_.load();) {
    const bool urgent = urgent_.exchange(false);
    if (asked_.exchange(false) || urgent) {
      idle = 0;
      looking_.store(true);
      chore_();
    }
    if (++idle <= kIdleGlances) {
      bell_.sleep_unless([&] { return urgent_.load() || stopped_.load(); }, kGlance);
    } else {
      looking_.store(false);
      bell_.sleep_unless([&] { return asked_.load() || urgent_.load() || stopped_.load(); }, std::chrono::hours(1));
    }
  }
}

}  // namespace rankwise::shm
