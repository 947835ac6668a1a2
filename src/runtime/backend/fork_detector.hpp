#pragma once

#include <pthread.h>

#include <atomic>

namespace rankwise::comm {

/// Tells the process that made an object from its forked children. Unlike getpid, it costs no system call.
class Origin {
 public:
  [[nodiscard]] bool is_inherited() const { return forks_so_far() != forks_; }

 private:
  static int forks_so_far() {
    static std::atomic<int> forks{pthread_atfork(nullptr, nullptr, [] { ++forks; })};
    return forks.load(std::memory_order_relaxed);
  }

  int forks_ = forks_so_far();
};

}  // namespace rankwise::comm
