#pragma once

#include <functional>

#include "runtime/backend/threads.hpp"

// A future's callback may start further collectives, while the main thread starts others. Taken as they arrive, the
// two would mix differently on each rank. So a call lends its turn to its callbacks: what they start comes directly
// after it, which is also the order when the callback runs at once on a future that has already completed.
namespace rankwise::comm::loan {

/// Runs `callbacks` on one of `threads`, and waits for them. Since they may in turn be waiting for a later call, it
/// returns as well once they have gone a second without borrowing.
void lend(Threads& threads, std::function<void()> callbacks);

/// Runs `call` if this thread is one of `threads` and has the turn. Returns whether it did.
bool borrow(const Threads& threads, const std::function<void()>& call);

/// Ends this thread's loan, if it has one.
void give_back(const Threads& threads);

}  // namespace rankwise::comm::loan
