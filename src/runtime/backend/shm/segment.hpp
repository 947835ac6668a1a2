#pragma once

#include <pthread.h>

#include <array>
#include <cstdint>

#include "base/descriptor.hpp"
#include "runtime/backend/shm/event_count.hpp"

// The layout of a group's shared memory.
namespace rankwise::runtime {

inline constexpr int kMaxRanks = 1024;

/// Must change with any layout below, so that two builds never share a segment.
inline constexpr std::uint32_t kLayoutVersion = 1;

inline constexpr size_t kCacheLine = 64;

/// Data that different ranks write lies this far apart, since processors fetch cache lines in pairs.
inline constexpr size_t kFalseSharingRange = 128;

enum class RankState : std::uint32_t { kAbsent, kPresent, kLeft, kDead };

/// The state that a rank publishes to its group.
struct alignas(kFalseSharingRange) SharedStatus {
  pthread_mutex_t alive_mutex;  ///< Robust, and held while the rank is present, so that the kernel reports its death.
  std::atomic<RankState> state;
  std::atomic<std::int32_t> blamed;        ///< One more than the rank that made it fail a call, or zero.
  std::atomic<std::int32_t> waits_for;     ///< One more than the rank that it waits for, or zero.
  std::atomic<std::uint32_t> out_of_step;  ///< Set once the rank has abandoned a collective.
  cpu_set_t cpus;
  alignas(kFalseSharingRange) EventCount p2p_event;
};

/// What a rank publishes in one round of a collective. One cache line, so a small call costs one miss for each peer.
struct alignas(kFalseSharingRange) RoundHeader {
  std::atomic<std::uint64_t> round;
  CallSpec call;
  std::uint64_t detail;  ///< The rank's largest piece in bytes, or the bits of its factor in PREMUL_SUM.
  std::array<std::byte, 24> inline_data;
};
static_assert(offsetof(RoundHeader, inline_data) + sizeof(RoundHeader::inline_data) == kCacheLine);

/// The two ends of a pipe, as counts of the bytes that have passed.
struct Cursors {
  alignas(kFalseSharingRange) std::atomic<std::uint64_t> written;
  alignas(kFalseSharingRange) std::atomic<std::uint64_t> consumed;
};

/// The shared state of the traffic from one rank to another.
struct PipeControl {
  Cursors messages;
  Cursors acks;  ///< Acknowledge the messages of the opposite direction.
  alignas(kFalseSharingRange)
      std::atomic<std::uint32_t> aborted;  ///< Set once the sender has abandoned a transfer with this peer.
  alignas(kFalseSharingRange) std::array<std::byte, 2048> ack_bytes;
};

/// The memory that a group shares. It has no name in any file system, and is freed with the last process that maps it.
/// It starts as zeros, and a page is allocated only when it is touched.
class Segment {
 public:
  /// A new segment, to be mapped by each of `ranks` ranks.
  static base::Descriptor create(int ranks);

  Segment(const base::Descriptor& memory, int ranks);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] EventCount& round_event() const { return *at<EventCount>(0); }
  [[nodiscard]] SharedStatus& status(int rank) const { return at<SharedStatus>(layout_.statuses)[rank]; }

  /// A rank has two headers, which it alternates.
  [[nodiscard]] RoundHeader& header(int rank, std::uint64_t round) const {
    return at<RoundHeader>(layout_.headers)[(2 * rank) + (round % 2)];
  }

  /// Where one rank puts data for one other. A pair has two cells and swaps them in each phase, so that a rank writes
  /// the lines that it has just read and already owns. Between chiplets that is over twice as fast.
  [[nodiscard]] std::byte* cell(int from, int to, std::uint64_t phase) const {
    const int index = phase % 2 == 0 ? (from * ranks_) + to : (to * ranks_) + from;
    return base_ + layout_.cells + (index * layout_.cell_bytes);
  }
  [[nodiscard]] size_t cell_bytes() const { return layout_.cell_bytes; }

  /// Where a rank puts data for all others. A rank alternates two slots, and a group of two also swaps them.
  [[nodiscard]] std::byte* slot(int rank, std::uint64_t phase) const {
    const size_t index = ranks_ == 2 ? (rank + phase) % 2 : (2 * rank) + (phase % 2);
    return base_ + layout_.slots + (index * layout_.slot_bytes);
  }
  [[nodiscard]] size_t slot_bytes() const { return layout_.slot_bytes; }

  [[nodiscard]] PipeControl& pipe_control(int from, int to) const {
    return at<PipeControl>(layout_.pipe_controls)[(from * ranks_) + to];
  }
  [[nodiscard]] Bytes pipe(int from, int to) const {
    return {base_ + layout_.pipes + (static_cast<size_t>((from * ranks_) + to) * layout_.pipe_bytes),
            layout_.pipe_bytes};
  }

 private:
  struct Layout {
    explicit Layout(int ranks);

    size_t cell_bytes, slot_bytes, pipe_bytes;
    size_t statuses, headers, pipe_controls, cells, slots, pipes, end;
  };

  template <typename T>
  [[nodiscard]] T* at(size_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  int ranks_;
  Layout layout_;
  std::byte* base_;
};

}  // namespace rankwise::runtime
