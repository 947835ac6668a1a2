#pragma once

#include <optional>
#include <string>
#include <vector>

#include "check/judge/origin.hpp"

// What a comparison with no finding does and does not show.
namespace rankwise::check {

struct Sensitivity {
  std::optional<double> typical;  ///< The median relative limit of the gradients, or else of the models' outputs.
  std::optional<double> largest;  ///< Of all gradients and outputs but the `outliers`.
  std::vector<report::Unchecked> outliers;
};

Sensitivity sensitivity_of(const std::vector<Judged>& judged);

/// What was not recorded, and what the compared steps never exercised.
std::vector<report::Unchecked> unrecorded_and_unexercised(const Comparison& comparison);

/// Why an input or an output that differs has not been called wrong.
const char* why_not_wrong(const Target& target);

/// What keeps the lack of a finding from being a pass, or "". `same_program` runs should have taken the same steps.
std::string obstacle_to_pass(const Comparison& comparison, const std::vector<Judged>& judged, bool same_program);

/// "3 steps", "1 backward pass".
std::string count_of(std::int64_t count, const std::string& noun);

}  // namespace rankwise::check
