#pragma once

#include <string>
#include <vector>

#include "check/judge/noise.hpp"

namespace rankwise::check {

struct Explanation {
  report::Cause cause = report::Cause::kValues;
  std::string summary;
  std::vector<int> ranks;
};

/// Why a target that is over its limit is so. It is plain "values" unless a test on the tensors shows more.
Explanation explain(const Target& target, const Limit& limit, int world);

/// Whether two ranks' copies of the same elements differ by more than the limit.
bool copies_disagree(const Target& target, const Limit& limit);

/// "gradient", "output" and so on.
const char* noun_of(report::Phase phase);

}  // namespace rankwise::check
