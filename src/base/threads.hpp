#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <system_error>
#include <thread>
#include <vector>

namespace rankwise::base {

/// The processors that the calling thread may run on, which under a scheduler are fewer than the machine's.
inline size_t usable_processors() {
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof(set), &set) != 0) {
    return std::max(std::thread::hardware_concurrency(), 1U);  // More processors than the set can hold.
  }
  return static_cast<size_t>(CPU_COUNT(&set));
}

/// How many threads are worth starting for `chunks` pieces of work of about a megabyte.
inline size_t threads_for(size_t chunks) {
  constexpr size_t kChunksPerThread = 2;  // Less work does not repay the cost of starting a thread.
  constexpr size_t kMostThreads = 32;     // More threads only compete for memory bandwidth.
  const size_t wanted = std::min(chunks / kChunksPerThread, kMostThreads);
  return wanted > 1 ? std::min(wanted, usable_processors()) : 1;
}

/// Calls `drain`, which must not throw, on up to `count` threads, the caller's among them. Threads last for this call
/// only, because a pool would not survive a fork.
template <typename Drain>
void on_threads(size_t count, const Drain& drain) {
  std::vector<std::jthread> threads;
  for (size_t i = 1; i < count; ++i) {
    try {
      threads.emplace_back(drain);
    } catch (const std::system_error&) {
      break;  // At the limit on threads, the ones that did start do all the work.
    }
  }
  drain();
}

/// Calls `work(i)`, which must not throw, once for each chunk in no fixed order.
template <typename Work>
void for_each_chunk(size_t chunks, const Work& work) {
  std::atomic<size_t> next{0};
  on_threads(threads_for(chunks), [&] {
    for (size_t i = next++; i < chunks; i = next++) {
      work(i);
    }
  });
}

}  // namespace rankwise::base
