#pragma once

#include "operators/judge/trial.hpp"
#include "report/report.hpp"

// The words for a faulty call, and the further runs that show when the fault occurs.
namespace rankwise::operators {

/// How a fault behaves when the call is made again.
struct Conditions {
  int faulty_repeats = 0;  ///< Of tuning::kConfirmations.
  bool needs_strides = false;
  bool needs_grad_mode = false;
  bool arrives_late = false;
};

Conditions find_conditions(const Call& call, const Evidence& evidence, const Device& device, const Outputs& like);

/// Fills in the cause, the operator, the summary, the figures and the details.
void describe_fault(const Call& call, const Evidence& evidence, const Conditions& conditions, report::Finding& finding);

}  // namespace rankwise::operators
