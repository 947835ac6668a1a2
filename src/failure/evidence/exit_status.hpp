#pragma once

#include "failure/blame/rank_status.hpp"
#include "process/job.hpp"

namespace rankwise::failure {

/// What a rank's exit and the end of its output tell.
RankStatus status_of_exit(const process::RankExit& exit);

JobStatus status_of_exit(const process::JobResult& result);

}  // namespace rankwise::failure
