#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>

#include "runtime/backend/shm/call.hpp"

namespace rankwise::shm {

/// Lets threads of any process sleep until shared state changes. Zeroed memory is a valid Doorbell.
///
/// The writer stores and then reads `sleepers_`; a sleeper raises `sleepers_` and then reads the state. One of them is
/// sure to see the other only if all four accesses are sequentially consistent, so callers must keep to that order.
class Doorbell {
 public:
  /// Costs one load when nobody sleeps.
  void ring() {
    if (sleepers_.load() != 0) {
      wake_all();
    }
  }

  /// Sleeps until a ring or for `longest`, unless `changed()`. Returns whether it slept.
  template <typename Changed>
  bool sleep_unless(const Changed& changed, std::chrono::microseconds longest) {
    sleepers_.fetch_add(1);
    const std::uint32_t heard = rings_.load();
    const bool sleeps = !changed();
    if (sleeps) {
      sleep(heard, longest);
    }
    sleepers_.fetch_sub(1);
    return sleeps;
  }

 private:
  void wake_all();
  void sleep(std::uint32_t heard, std::chrono::microseconds longest);

  std::atomic<std::uint32_t> rings_{0};
  std::atomic<std::uint32_t> sleepers_{0};
};

/// How often a sleeping rank looks for dead peers, who ring no bell.
inline constexpr std::chrono::milliseconds kWatchPeriod{50};

/// The part of a wait that comes before sleep: it spins, and then offers its core to others for a little longer.
class Spin {
 public:
  /// Where ranks outnumber cores, the awaited peer may need this very core, so it is offered at once.
  explicit Spin(bool crowded) : pauses_(crowded ? 0 : kPauses) {}

  /// Lets a moment pass. Returns false once it is time to sleep.
  bool again() {
    if (pauses_ > 0) {
      --pauses_;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb" ::: "memory");
#endif
      return true;
    }
    const Clock::time_point now = Clock::now();
    if (until_ == Clock::time_point()) {
      until_ = now + kYielding;
    }
    return now < until_ && sched_yield() == 0;
  }

 private:
  static constexpr int kPauses = 256;
  static constexpr std::chrono::microseconds kYielding{500};

  int pauses_;
  Clock::time_point until_{};
};

/// `now + timeout`, which stays in range for a timeout that means "never".
inline Clock::time_point deadline_after(Timeout timeout) {
  return Clock::now() + std::min<Timeout>(timeout, std::chrono::years(50));
}

}  // namespace rankwise::shm
