#pragma once

#include <cstddef>

#include "runtime/backend/shm/call.hpp"

namespace rankwise::shm {

/// Copies out of a segment into a tensor of `total` bytes. One that would not stay in the cache anyway is written past
/// it, which saves reading each line before it is overwritten.
void copy_out(const std::byte* from, Bytes to, size_t total);

/// Copies into memory that another core has read last.
///
/// If that core shares a cache with this one, plain stores are fastest. If it does not, as on another chiplet or
/// socket, each line must first be fetched back, and stores that go past the caches are over twice as fast. Threads
/// move, and a virtual machine hides where they are, so this times both kinds as it goes. Not thread-safe.
class CopierIn {
 public:
  void copy(Bytes from, std::byte* to);

 private:
  // Recent nanoseconds for each byte.
  double plain_ = 0;
  double streamed_ = 0;
  unsigned pieces_ = 0;
};

}  // namespace rankwise::shm
