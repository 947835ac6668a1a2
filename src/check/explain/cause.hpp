#pragma once

#include "check/judge/judged_pair.hpp"

// Names the cause of a wrong tensor. The tests here need ranks or earlier steps; tensor/diagnose has those on values.
namespace rankwise::check {

struct Explanation {
  Cause cause = Cause::kValues;
  std::string summary;
  std::vector<int> ranks;
};

/// The cause is `values` unless a test shows more. With `finds_pattern`, the summary also gives any pattern that
/// assert_close would name, which costs a copy of the tensor and never changes the cause.
Explanation classify_cause(const JudgedPair& judged, int world, bool finds_pattern);

}  // namespace rankwise::check
