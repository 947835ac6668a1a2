#pragma once

#include <memory>

#include "runtime/backend/shm/collectives.hpp"
#include "runtime/backend/shm/mailbox.hpp"
#include "runtime/backend/shm/seat.hpp"

namespace rankwise::shm {

/// All that one rank has of a group in shared memory.
struct Group {
  /// Every member must construct one. Ranks may be processes, or threads that have the same Segment.
  Group(std::shared_ptr<Segment> segment, Members members, Timeout timeout)
      : seat(std::move(segment), std::move(members)), collectives(seat, timeout), mailbox(seat) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() { close(); }

  /// Fails the calls in progress, here and on the ranks that wait for this one. Thread-safe.
  void close() {
    seat.leave();
    mailbox.stop();
  }

  Seat seat;
  Collectives collectives;
  Mailbox mailbox;
};

}  // namespace rankwise::shm
