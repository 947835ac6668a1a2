#pragma once

#include "check/judge/verdict.hpp"

namespace rankwise::check {

struct JudgedComparison {
  const std::vector<JudgedPair>& pairs;
  const std::vector<JudgedPair>& state;
  const std::map<const JudgedPair*, const char*>& excused_state;  ///< As StateJudgement::excused.
};

/// Fills in the report's counts, its table of tensors and what it leaves unchecked, once the first fault is known.
void tabulate(const Comparison& comparison, const JudgedComparison& judged, Judgement& judgement);

}  // namespace rankwise::check
