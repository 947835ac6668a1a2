#pragma once

#include <c10/core/Stream.h>

#include <functional>

#include "check/trace/settings.hpp"

// Follows the accelerator streams on which operators run, and holds some of them back to bring out races.
namespace rankwise::check {

/// Calls `observer` before an operator that runs on another stream than the last one of its thread. Once it has
/// returned true, the host waits for every operator, so that no tensor is recorded before it is ready.
void watch_streams(std::function<bool()> observer);

/// Must keep the current stream of the device busy for that many seconds, and return at once.
using StreamSleep = std::function<void(c10::Device, double seconds)>;

/// Once a second stream has been used, the kernels of each stream run later than they are launched, by up to three
/// times `seconds`. Streams are numbered as they are first used. Of any two among four successive ones, each is the
/// later in one order.
/// `kNone` also ends the watch.
void delay_streams(StreamDelay order, double seconds, StreamSleep sleep);

}  // namespace rankwise::check
