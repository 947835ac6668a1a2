#pragma once

#include "failure/run/triage.hpp"
#include "report/report.hpp"

namespace rankwise::failure {

/// Diagnoses one launch from evidence folders, which may still be growing, without touching any process. The launch
/// passes only if every one of its ranks is known to have exited with 0.
report::Report report_on_evidence(const TriageOptions& options);

}  // namespace rankwise::failure
