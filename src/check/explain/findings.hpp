#pragma once

#include "check/judge/verdict.hpp"

// Turns the fault that the judge found into findings: its cause, its culprit ranks, and where in the tensor it lies.
namespace rankwise::check {

/// Adds the findings and warnings to the report of `judgement`, which must be that of `comparison`.
void explain(const Comparison& comparison, Judgement& judgement);

}  // namespace rankwise::check
