#pragma once

#include <functional>
#include <memory>

#include "failure/collectives/watch/flight.hpp"
#include "failure/collectives/watch/watch.hpp"

// Catches operators that touch the buffers of a call before it is waited for. All of it is thread-safe.
namespace rankwise::failure {

/// Comes before the rest, and again in a forked child, which forgets its parent's calls. `interpreter` must last.
void start_race_detection(const Interpreter& interpreter);

/// Guards the buffers of a call that the calling thread has just made. `is_running` is asked on accelerators only,
/// where the program can wait in ways that no hook sees, and must say false when in doubt.
void guard(const std::shared_ptr<Flight>& flight, std::function<bool()> is_running);

/// The program has waited for this call, and so for those that it cannot have overtaken.
void release(const Flight& flight);

/// Holds a new call's buffers against the guarded ones. False if they are still in another call's hands.
bool admit(const Call& call, const Cargo& cargo);

}  // namespace rankwise::failure
