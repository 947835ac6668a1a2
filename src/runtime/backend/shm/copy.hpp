#pragma once

#include "runtime/backend/shm/call.hpp"

// Copies into and out of shared memory.
namespace rankwise::runtime {

/// Copies out of a segment into a tensor of `total` bytes. A tensor too large for the cache gets streaming stores,
/// which save reading each line before it is overwritten.
void copy_out(const std::byte* from, Bytes to, size_t total);

/// Copies into memory that another core has read last.
///
/// If that core shares a cache with this one, plain stores are fastest. If it does not, as on another chiplet or
/// socket, each line must first be fetched back, and streaming stores are over twice as fast. Threads move, and a
/// virtual machine hides where they are, so this times both kinds as it goes. Not thread-safe.
class AdaptiveCopier {
 public:
  void copy(Bytes from, std::byte* to);

 private:
  // Moving averages, in nanoseconds per byte.
  double plain_ = 0;
  double streamed_ = 0;
  unsigned pieces_ = 0;
};

}  // namespace rankwise::runtime
