#pragma once

#include <optional>
#include <string>

#include "check/judge/origin.hpp"

namespace rankwise::check {

// Each gives the reason why a correct program would show this difference too, and the change that removes it.

/// For a gap in the samples.
std::optional<std::string> excuse_samples(const Comparison& comparison, const SampleGap& gap);

/// For a first wrong output or gradient.
std::optional<std::string> excuse_target(const Comparison& comparison, const Target& target, const Round& round);

}  // namespace rankwise::check
