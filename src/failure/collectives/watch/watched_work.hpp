#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

// Wraps the backend's Work, to learn when the program waits for a call.
namespace rankwise::failure {

class WatchedCall;

/// A Work that forwards to `work`, and completes `calls` once the program learns that it is over.
c10::intrusive_ptr<c10d::Work> watch_work(c10::intrusive_ptr<c10d::Work> work,
                                          const std::vector<std::shared_ptr<WatchedCall>>& calls,
                                          bool is_batch = false);

/// A backend defers the calls that this thread makes on a group between startCoalescing and endCoalescing, whose Work
/// stands for them all. The dispatcher sees neither method, so their callers must call these functions.
void begin_batch(std::int64_t group);
c10::intrusive_ptr<c10d::Work> end_batch(std::int64_t group, c10::intrusive_ptr<c10d::Work> work);

/// False if this thread has no batch open on the group.
bool join_batch(std::int64_t group, const std::shared_ptr<WatchedCall>& watched);

}  // namespace rankwise::failure
