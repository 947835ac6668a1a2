#pragma once

#include "runtime/backend/shm/collectives.hpp"
#include "runtime/backend/shm/point_to_point.hpp"

namespace rankwise::runtime {

/// One rank's state of a group in shared memory.
struct ShmGroup {
  /// Every member must construct one. Ranks may be processes, or threads that have the same Segment.
  ShmGroup(std::shared_ptr<Segment> segment, Members members, Timeout timeout)
      : liveness(std::move(segment), std::move(members)), collectives(liveness, timeout), p2p(liveness) {}
  ~ShmGroup() { close(); }

  /// Fails the calls in progress, here and on the ranks that wait for this one. Thread-safe.
  void close() {
    liveness.leave();
    p2p.stop();
  }

  Liveness liveness;
  Collectives collectives;
  PointToPoint p2p;
};

}  // namespace rankwise::runtime
