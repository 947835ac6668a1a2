#pragma once

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/descriptor.hpp"
#include "runtime/backend/shm/call.hpp"
#include "runtime/backend/shm/doorbell.hpp"

namespace rankwise::shm {

inline constexpr int kMaxRanks = 1024;

/// Changes with anything below, so that two builds never share a segment.
inline constexpr std::uint32_t kLayoutVersion = 1;

inline constexpr size_t kLine = 64;

/// Data that different ranks write lies this far apart, since processors fetch cache lines in pairs.
inline constexpr size_t kApart = 128;

enum class State : std::uint32_t { kAbsent, kPresent, kLeft, kDead };

/// What a rank makes known about itself.
struct alignas(kApart) Presence {
  pthread_mutex_t life;  ///< Robust, and held while the rank is present, so that the kernel reports its death.
  std::atomic<State> state;
  std::atomic<std::int32_t> excuse;        ///< One more than the rank on whose account it gave up a call, or zero.
  std::atomic<std::int32_t> waits_for;     ///< One more than the rank for which it sleeps, or zero.
  std::atomic<std::uint32_t> out_of_step;  ///< Set once it has abandoned a collective.
  cpu_set_t cpus;
  alignas(kApart) Doorbell mail;
};

/// A rank's word in one round of a collective: one cache line, so that a small call costs a single miss for each peer.
struct alignas(kApart) Notice {
  std::atomic<std::uint64_t> round;
  Call call;
  std::uint64_t detail;  ///< The most bytes that it has for any peer, or the bits of its factor in PREMUL_SUM.
  std::array<std::byte, 24> small;
};
static_assert(offsetof(Notice, small) + sizeof(Notice::small) == kLine);

/// The two ends of a pipe, as counts of the bytes that have passed.
struct Cursors {
  alignas(kApart) std::atomic<std::uint64_t> written;
  alignas(kApart) std::atomic<std::uint64_t> consumed;
};

/// What one rank sends to another.
struct Channel {
  Cursors messages;
  Cursors receipts;                                ///< For the messages that came the other way.
  alignas(kApart) std::atomic<std::uint32_t> cut;  ///< Set once the sender has abandoned a transfer with this peer.
  alignas(kApart) std::array<std::byte, 2048> receipt_bytes;
};

/// The memory that a group shares. It has no name in any file system and goes with the last process that maps it.
/// All of it starts as zeros, and a page exists only once it is touched.
class Segment {
 public:
  /// A new segment, to be mapped by each of `ranks` ranks.
  static base::Descriptor create(int ranks);

  Segment(const base::Descriptor& memory, int ranks);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] Doorbell& round_bell() const { return *at<Doorbell>(0); }
  [[nodiscard]] Presence& presence(int rank) const { return at<Presence>(layout_.presences)[rank]; }

  /// A rank has two, and uses them in turn.
  [[nodiscard]] Notice& notice(int rank, std::uint64_t round) const {
    return at<Notice>(layout_.notices)[(2 * rank) + (round % 2)];
  }

  /// Where one rank puts data for one other. A pair has two cells and swaps them at each turn, so that a rank writes
  /// the lines that it has just read and already owns. Between chiplets that is over twice as fast.
  [[nodiscard]] std::byte* cell(int from, int to, std::uint64_t turn) const {
    const int index = turn % 2 == 0 ? (from * ranks_) + to : (to * ranks_) + from;
    return base_ + layout_.cells + (index * layout_.cell_bytes);
  }
  [[nodiscard]] size_t cell_bytes() const { return layout_.cell_bytes; }

  /// Where a rank puts data for all others. It has two and uses them in turn, but a group of two swaps them too.
  [[nodiscard]] std::byte* slot(int rank, std::uint64_t turn) const {
    const size_t index = ranks_ == 2 ? (rank + turn) % 2 : (2 * rank) + (turn % 2);
    return base_ + layout_.slots + (index * layout_.slot_bytes);
  }
  [[nodiscard]] size_t slot_bytes() const { return layout_.slot_bytes; }

  [[nodiscard]] Channel& channel(int from, int to) const { return at<Channel>(layout_.channels)[(from * ranks_) + to]; }
  [[nodiscard]] Bytes pipe(int from, int to) const {
    return {base_ + layout_.pipes + (static_cast<size_t>((from * ranks_) + to) * layout_.pipe_bytes),
            layout_.pipe_bytes};
  }

 private:
  struct Layout {
    explicit Layout(int ranks);

    size_t cell_bytes, slot_bytes, pipe_bytes;
    size_t presences, notices, channels, cells, slots, pipes, end;
  };

  template <typename T>
  [[nodiscard]] T* at(size_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  int ranks_;
  Layout layout_;
  std::byte* base_;
};

}  // namespace rankwise::shm
