#pragma once

#include "failure/run/triage.hpp"

namespace rankwise::failure {

/// Judges one launch from folders of evidence, which may still be written to. It touches no process. A launch passes
/// only if every one of its ranks is known to have exited with 0.
report::Report report_on_evidence(const TriageOptions& options);

}  // namespace rankwise::failure
