#pragma once

#include "check/judge/judged_pair.hpp"

namespace rankwise::check {

/// If a wrong output has a bias of its module too often, as when each rank adds it before a sum, says so. Else empty.
std::string describe_repeated_bias(const Comparison& comparison, const JudgedPair& output);

}  // namespace rankwise::check
