#pragma once

#include "failure/run/step_watch.hpp"

// Connects the rules to the commands that watch a job.
namespace rankwise::check {

/// For `run --watch`, which sees every rank and ends the job at a fault.
failure::StepWatch watch_whole_job();

/// For the first rank's `record --watch`. The logs keep only the latest steps, so it saves what it finds in the first
/// of its folders, and says so on standard error.
failure::StepWatch watch_and_save();

/// For `triage`, which takes what was saved, and else judges the steps that are left.
failure::StepWatch judge_saved_steps();

}  // namespace rankwise::check
