#include "runtime/backend/shm/event_count.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace rankwise::runtime {

// A raw futex, because std::atomic::wait has no timeout and may use a futex that is private to the process.
static_assert(std::atomic<std::uint32_t>::is_always_lock_free && std::atomic<std::uint64_t>::is_always_lock_free);

void EventCount::wake_all() {
  epoch_.fetch_add(1);
  ::syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void EventCount::sleep(std::uint32_t epoch, std::chrono::microseconds longest) {
  const timespec span{longest.count() / 1'000'000, longest.count() % 1'000'000 * 1000};
  ::syscall(SYS_futex, &epoch_, FUTEX_WAIT, epoch, &span, nullptr, 0);
}

}  // namespace rankwise::runtime
