#pragma once

#include <cstring>

#include "runtime/backend/shm/segment.hpp"

namespace rankwise::runtime {

/// One end of a ring of bytes with one writer and one reader. Every write is padded to whole cache lines.
///
/// Storing a cursor releases the bytes behind it to the other end, whose load acquires them. Both are seq_cst because
/// EventCount requires it.
class PipeEnd {
 public:
  static PipeEnd writer(Cursors& cursors, Bytes ring) { return {cursors.written, cursors.consumed, ring, ring.size()}; }
  static PipeEnd reader(Cursors& cursors, Bytes ring) { return {cursors.consumed, cursors.written, ring, 0}; }

  /// The next bytes to write or to read, at most `wanted` of them. Empty when the pipe is full or empty.
  Bytes next(size_t wanted) {
    if (limit_ - position_ < wanted) {
      limit_ = other_->load() + lead_;
    }
    const size_t start = position_ % ring_.size();
    return ring_.subspan(start, std::min({wanted, static_cast<size_t>(limit_ - position_), ring_.size() - start}));
  }

  void advance(size_t bytes) { position_ += round_up(bytes, kCacheLine); }

  /// Publishes this end's position. Returns whether it has changed.
  bool publish() {
    if (published_ == position_) {
      return false;
    }
    own_->store(published_ = position_);
    return true;
  }

  template <typename Record>
  bool write(const Record& record) {
    static_assert(sizeof record <= kCacheLine);
    const Bytes room = next(sizeof record);
    if (!room.empty()) {
      std::memcpy(room.data(), &record, sizeof record);
      advance(sizeof record);
    }
    return !room.empty();
  }

  template <typename Record>
  bool read(Record& record) {
    const Bytes data = next(sizeof record);
    if (!data.empty()) {
      std::memcpy(&record, data.data(), sizeof record);
      advance(sizeof record);
    }
    return !data.empty();
  }

 private:
  PipeEnd(std::atomic<std::uint64_t>& own, std::atomic<std::uint64_t>& other, Bytes ring, size_t lead)
      : own_(&own), other_(&other), ring_(ring), lead_(lead), limit_(lead) {}

  std::atomic<std::uint64_t>* own_;
  std::atomic<std::uint64_t>* other_;
  Bytes ring_;
  size_t lead_;  ///< How far this end may be ahead of the other.
  std::uint64_t limit_;
  std::uint64_t position_ = 0;
  std::uint64_t published_ = 0;
};

}  // namespace rankwise::runtime
