#pragma once

#include "check/judge/judged_pair.hpp"

// The reasons for the verdict `inconclusive` that hold even if the reference is the ranks' equal. Each text says what
// to change.
namespace rankwise::check {

/// Why the ranks' steps cannot be paired, if one rank trains more models than another has.
std::optional<std::string> reason_for_unequal_models(const Run& run);

/// Why a comparison with no fault is still no pass, or "". Runs of the `same_program` must take the same steps.
std::string reason_against_pass(const Comparison& comparison, const std::vector<JudgedPair>& judged, bool same_program);

/// What to change if rounding alone moves the results of a run in `precision` far.
std::string advice_for_coarse_check(tensor::DType precision);

}  // namespace rankwise::check
