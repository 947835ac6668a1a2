#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

#include "runtime/backend/shm/call.hpp"

// How a rank waits: it spins, yields, and then sleeps on a futex.
namespace rankwise::runtime {

/// Lets threads of any process sleep until shared state changes. Zeroed memory is a valid EventCount.
///
/// The writer stores and then reads `sleepers_`; a sleeper raises `sleepers_` and then reads the state. One of them is
/// sure to see the other only if all four accesses are sequentially consistent, so callers must keep to that order.
class EventCount {
 public:
  /// Costs one load when nobody sleeps.
  void notify() {
    if (sleepers_.load() != 0) {
      wake_all();
    }
  }

  /// Sleeps until a `notify` or for `longest`, unless `changed()`. Returns whether it slept.
  template <typename Changed>
  bool sleep_unless(const Changed& changed, std::chrono::microseconds longest) {
    sleepers_.fetch_add(1);
    const std::uint32_t epoch = epoch_.load();
    const bool sleeps = !changed();
    if (sleeps) {
      sleep(epoch, longest);
    }
    sleepers_.fetch_sub(1);
    return sleeps;
  }

 private:
  // A raw futex, because std::atomic::wait has no timeout and may use a futex that is private to the process.
  static_assert(std::atomic<std::uint32_t>::is_always_lock_free && std::atomic<std::uint64_t>::is_always_lock_free);

  void wake_all() {
    epoch_.fetch_add(1);
    ::syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  void sleep(std::uint32_t epoch, std::chrono::microseconds longest) {
    const timespec span{longest.count() / 1'000'000, longest.count() % 1'000'000 * 1000};
    ::syscall(SYS_futex, &epoch_, FUTEX_WAIT, epoch, &span, nullptr, 0);
  }

  std::atomic<std::uint32_t> epoch_{0};
  std::atomic<std::uint32_t> sleepers_{0};
};

/// How often a sleeping rank checks for dead peers, which cannot notify it.
inline constexpr std::chrono::milliseconds kLivenessPeriod{50};

/// The part of a wait that comes before sleep: spinning, and then yielding for a little longer.
class Spin {
 public:
  /// If ranks outnumber cores, the awaited peer may need this core, so the thread yields at once.
  explicit Spin(bool oversubscribed) : pauses_(oversubscribed ? 0 : kPauses) {}

  /// Pauses or yields once. Returns false when it is time to sleep.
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

}  // namespace rankwise::runtime
