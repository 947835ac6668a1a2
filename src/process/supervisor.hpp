#pragma once

#include "process/job.hpp"

namespace rankwise::process {

/// The body of a child of the server. Forks the job's ranks and returns only in them. The supervisor itself watches
/// them until the job ends or `client` hangs up, ends all its descendants, sends a JobResult to `report`, and exits.
void supervise(const Job& job, int client, int report) noexcept;

}  // namespace rankwise::process
