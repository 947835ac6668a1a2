#include "failure/run/run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "base/host.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/collectives/call_audit.hpp"
#include "failure/evidence/evidence_folder.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "failure/evidence/python_ranks.hpp"
#include "failure/run/job_monitor.hpp"
#include "failure/run/live_job.hpp"
#include "process/interrupt.hpp"
#include "process/program.hpp"
#include "process/workspace.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;

constexpr double kTerminationSeconds = 0.2;
constexpr double kCheckpointSeconds = 30;  // As long as torchrun gives.
constexpr double kUnwindingSecondsAtHang = 3;
constexpr double kUnwindingSecondsAtDeath = 0.3;

JobFolders make_folders(process::Workspace& workspace) {
  JobFolders folders{.evidence = workspace.claim("evidence")};
  fs::create_directory(folders.evidence);
  if (workspace.is_kept()) {
    folders.logs = workspace.claim("logs");
    fs::create_directory(folders.logs);
    write_evidence_manifest(workspace.claim("manifest.json").parent_path());
  } else {
    folders.temporary = workspace.path();
  }
  return folders;
}

// All of it is taken while the ranks still run, so that nothing which their ending causes is held against them.
// `seen` gets what the processes alone tell.
std::vector<report::Finding> gather_findings(LiveJob& job, CallAudit& audit, const fs::path& evidence, Ending ending,
                                             const RunOptions& options, JobStatus& seen) {
  seen = job.story();
  seen.hung = ending == Ending::kHung || ending == Ending::kOverdue;
  if (!job.all_ended()) {
    ask_python_ranks(evidence, seen.hung);
  }
  JobStatus story = seen;
  if (ending != Ending::kFinished) {
    add_python_evidence(evidence, story);
  }
  if (options.add_evidence) {
    options.add_evidence(story);
  }
  audit.conclude(story);
  std::vector<report::Finding> findings = first_failure(story);
  // Ranks that the program spawned for itself are not the launcher's processes.
  if (!findings.empty() && story.world == seen.world &&
      (story.hung || findings[0].cause == report::Cause::kHang || findings[0].cause == report::Cause::kUnknown)) {
    job.add_native_stacks(story, story.hung ? kUnwindingSecondsAtHang : kUnwindingSecondsAtDeath);
    findings = first_failure(story);
    for (RankStatus& rank : seen.ranks) {
      rank.native_stack = std::ranges::find(story.ranks, rank.rank, &RankStatus::rank)->native_stack;
    }
  }
  return findings;
}

std::vector<report::Finding> findings_of_spawned_ranks(const fs::path& evidence, int launched) {
  const std::optional<JobStatus> spawned = crashed_spawned_ranks(evidence, launched);
  std::vector<report::Finding> findings = spawned ? first_failure(*spawned) : std::vector<report::Finding>{};
  if (!findings.empty()) {
    findings.front().details.push_back({"then", "the program that spawned the ranks exited with 0 all the same"});
  }
  return findings;
}

// For `rankwise triage`. A full disk must not cost the user the report.
void keep_records(const JobStatus& seen, double started, const fs::path& evidence, report::Report& report) {
  const std::string job = fmt::format("run {}", getpid());
  try {
    for (const RankStatus& story : seen.ranks) {
      write_rank_record({.launched = {story.rank, seen.world, job, base::host_name()},
                         .started = started,
                         .seen = base::unix_seconds(),
                         .hung = seen.hung,
                         .peak_memory = report.peak_memory[story.rank],
                         .story = story,
                         .folder = evidence});
    }
  } catch (const base::Error& error) {
    report.notes.emplace_back(error.what());
  }
}

report::Report run_ranks(const RunOptions& options) {
  process::catch_interrupts();
  process::Workspace workspace(options.out);
  const JobFolders folders = make_folders(workspace);
  CallAudit audit(folders.evidence);
  const double started = base::unix_seconds();
  LiveJob job(options, folders);

  report::Report report{.out = options.out};
  JobStatus seen;
  try {
    const Ending ending = keep_vigil(job, audit, folders.evidence, options);
    report.findings = gather_findings(job, audit, folders.evidence, ending, options, seen);
    if (ending == Ending::kFinished && !options.watch) {
      report.findings.clear();
    }
    if (ending == Ending::kFinished && report.findings.empty() && !options.body) {
      report.findings = findings_of_spawned_ranks(folders.evidence, options.ranks);
    }
    // The rank that the others happened to be waiting for is no culprit.
    if (ending == Ending::kOverdue && !report.findings.empty() && report.findings[0].cause == report::Cause::kHang) {
      report.findings[0].ranks.clear();
      report.findings[0].summary = fmt::format("still making calls at its time limit of {} s", options.limit_seconds);
    }
    report.verdict =
        ending == Ending::kFinished && report.findings.empty() ? report::Verdict::kOk : report::Verdict::kFailed;
    job.end(SIGTERM, kTerminationSeconds);
  } catch (const process::Interrupted& interruption) {
    seen = job.story();
    job.end(interruption.signal, options.body ? kTerminationSeconds : kCheckpointSeconds);
  }
  for (const process::RankProcess& rank : job.ranks()) {
    report.peak_memory.push_back(rank.peak_memory);
  }
  report.notes = job.notes();
  if (workspace.is_kept()) {
    keep_records(seen, started, folders.evidence, report);
  }
  process::throw_if_interrupted();

  if (options.watch) {
    report.compared = audit.checked();
    report.not_compared = audit.unchecked();
  }
  if (options.watch || report.verdict == report::Verdict::kFailed) {
    std::ranges::copy(audit.notes(), std::back_inserter(report.notes));
  }
  // A multi-rank test is watched whether or not it makes any call.
  if (options.watch && !options.body && report.verdict == report::Verdict::kOk && report.compared == 0) {
    report.verdict = report::Verdict::kInconclusive;
    report.reason =
        "the job finished, but --watch could check no call; it sees those that Python ranks make through "
        "torch.distributed, so leave it out for any other program";
  }
  if (report.not_compared > 0) {
    report.unchecked.push_back({fmt::format("{} call{}", report.not_compared, report.not_compared == 1 ? "" : "s"),
                                "a rank's part of the call was never waited for, or is no longer in its log"});
  }
  return report;
}

}  // namespace

report::Report run_job(const RunOptions& options) {
  if (options.ranks < 1) {
    throw base::Error(fmt::format("cannot start {} ranks; give at least 1", options.ranks));
  }
  if (!options.body) {
    process::require_program(options.program);
    return run_ranks(options);
  }
  const process::CallersSignals signals;
  RunOptions forked = options;
  forked.body = [&](int rank) {
    signals.restore();
    return options.body(rank);
  };
  return run_ranks(forked);
}

}  // namespace rankwise::failure
