#pragma once

#include <c10/core/Device.h>

#include "failure/links/trials/exchange.hpp"

namespace c10d {
class ProcessGroup;
}

// One operation on a process group, called as torch.distributed's Python function for it would call it.
namespace rankwise::failure::trials {

/// Copies the exchange's memory to the device, makes the trial's call, waits for it, and copies the memory back.
void perform(c10d::ProcessGroup& group, const Trial& trial, c10::Device device, Exchange& exchange);

void barrier(c10d::ProcessGroup& group, c10::Device device);

/// Both ends of the link must call it. Only the sender's outcome has figures.
Outcome time_link(c10d::ProcessGroup& group, Link link, c10::Device device);

}  // namespace rankwise::failure::trials
