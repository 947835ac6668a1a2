#pragma once

#include "failure/run/run.hpp"
#include "operators/log.hpp"
#include "operators/settings.hpp"
#include "process/workspace.hpp"

// `rankwise ops`.
namespace rankwise::operators {

/// Runs the job with its operators judged. The folder of `settings` is chosen here. Throws as failure::run_job.
report::Report judge_job(failure::RunOptions job, Settings settings);

/// Turns the report on a job's processes into that on its operators.
void add_verdict(const std::vector<ProcessLog>& logs, const std::vector<Fault>& faults, report::Report& report);

/// Moves the fault's reproducer, if it has one, to the entry `name` of a workspace that is kept, and says so in the
/// finding.
void keep_reproducer(Fault& fault, process::Workspace& workspace, const std::string& name);

}  // namespace rankwise::operators
