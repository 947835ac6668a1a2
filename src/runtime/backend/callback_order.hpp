#pragma once

#include "runtime/backend/thread_pool.hpp"

// A future's callback may start collectives while the main thread starts others. In order of arrival, the two would
// interleave differently on each rank. So the queue position after a call is reserved for its callbacks. That is also
// the order when a callback runs at once, on a future that has already completed.
namespace rankwise::runtime {

/// Runs `callbacks` in `pool` and waits for them. Since they may be waiting for a later call, the reservation expires
/// and the wait ends once they have not used it for a second.
void run_with_reservation(ThreadPool& pool, std::function<void()> callbacks);

/// Runs `call` if this thread holds a reservation in `pool`. Returns whether it did.
bool use_reservation(const ThreadPool& pool, const std::function<void()>& call);

/// Ends this thread's reservation, if it has one.
void end_reservation(const ThreadPool& pool);

}  // namespace rankwise::runtime
