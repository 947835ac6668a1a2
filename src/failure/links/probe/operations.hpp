#pragma once

#include <c10/core/Device.h>

#include "failure/links/trials/trial_buffers.hpp"

namespace c10d {
class ProcessGroup;
}

// One operation on a process group, called as torch.distributed's Python function for it would call it.
namespace rankwise::failure {

/// Copies the buffers to the device, makes the trial's call, waits for it, and copies the buffers back.
void run_operation(c10d::ProcessGroup& group, const Trial& trial, c10::Device device, TrialBuffers& tensors);

void run_barrier(c10d::ProcessGroup& group, c10::Device device);

/// Both ends of the link must call it. Only the sender's outcome has figures.
TrialOutcome time_link(c10d::ProcessGroup& group, Link link, c10::Device device);

}  // namespace rankwise::failure
