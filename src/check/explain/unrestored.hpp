#pragma once

#include "check/judge/verdict.hpp"

// Names what a resumed run has not restored. The comparison's reference is the unbroken run, from its checkpoint on.
namespace rankwise::check {

struct ResumedRuns {
  const Comparison& comparison;
  const Run& interrupted;  ///< Has the hashes of its inputs and weights from its first step on.
  int first_step = 0;      ///< The first after the checkpoint.
};

/// Whether the resumed run has begun from the program's initial weights and first batch.
bool starts_from_scratch(const ResumedRuns& runs);

/// One finding for each kind of thing that was not restored, or else the first difference. `training` judges all but
/// the state, and `state` all. Steps are counted from the checkpoint.
std::vector<report::Finding> find_unrestored(const ResumedRuns& runs, const Judgement& training,
                                             const Judgement& state);

/// A warning if a scheduler is behind, although the learning rates have agreed so far.
std::optional<report::Finding> find_late_schedule(const ResumedRuns& runs);

}  // namespace rankwise::check
