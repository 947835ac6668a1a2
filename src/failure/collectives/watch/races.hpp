#pragma once

#include <memory>

#include "failure/collectives/watch/watch.hpp"
#include "failure/collectives/watch/watched_call.hpp"

// Catches operators that touch the buffers of a call before it is waited for. All of it is thread-safe.
namespace rankwise::failure {

/// Call this first, and again in a forked child, which forgets its parent's calls. `interpreter` must never be freed.
void start_race_detection(const Interpreter& interpreter);

/// Guards the buffers of a call that this thread has just made.
void guard_buffers(const std::shared_ptr<WatchedCall>& watched);

/// Stops guarding a call that the program has waited for, and the earlier calls that must have finished before it.
void release_buffers(const WatchedCall& watched);

/// Checks a new call's buffers for races with guarded calls. Returns false if another call is still using them.
bool check_new_call(const Call& call, const CallBuffers& memory);

}  // namespace rankwise::failure
