#pragma once

#include <cstdint>
#include <filesystem>

#include "failure/collectives/call_audit.hpp"
#include "failure/run/live_job.hpp"

namespace rankwise::failure {

/// `kOverdue` has passed its time limit while its ranks were still making calls.
enum class Ending : std::uint8_t { kFinished, kFailed, kHung, kOverdue };

/// Watches a job until every rank has exited with 0, it has hung, or it has failed and the other ranks have had a
/// moment to show their part in that. It ends no process. Throws Interrupted.
Ending keep_vigil(LiveJob& job, CallAudit& audit, const std::filesystem::path& evidence, const RunOptions& options);

}  // namespace rankwise::failure
