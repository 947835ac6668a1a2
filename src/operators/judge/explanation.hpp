#pragma once

#include "operators/judge/trial.hpp"
#include "report/report.hpp"

// The words for a faulty call.
namespace rankwise::operators {

/// Fills in the cause, the operator, the summary, the figures and the details.
void describe_fault(const Call& call, const Evidence& evidence, const Conditions& conditions, report::Finding& finding);

}  // namespace rankwise::operators
