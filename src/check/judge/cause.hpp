#pragma once

#include <string>
#include <vector>

#include "parity/noise.hpp"

namespace rankwise {

struct Cause {
  std::string name;  ///< One of the contract's.
  std::string summary;
  std::vector<int> ranks;
};

/// Why a target that is over its limit is so. It is plain "values" unless a test on the tensors shows more.
Cause explain(const Target& target, const Limit& limit, int world);

/// Whether two ranks' copies of the same elements differ by more than the limit.
bool copies_disagree(const Target& target, const Limit& limit);

/// "gradient", "output" and so on.
const char* noun_of(Phase phase);

}  // namespace rankwise
