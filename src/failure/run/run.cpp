#include "failure/run/run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/clock.hpp"
#include "base/describe_count.hpp"
#include "base/host.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/evidence/evidence_folder.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "failure/evidence/python_ranks.hpp"
#include "failure/run/flight_records.hpp"
#include "failure/run/job_monitor.hpp"
#include "process/interrupt.hpp"
#include "process/program.hpp"
#include "process/sandbox/mounts.hpp"
#include "process/workspace.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;

constexpr double kTerminationSeconds = 0.2;
constexpr double kCheckpointSeconds = 30;  // As long as torchrun gives.
constexpr double kUnwindingSecondsAtHang = 3;
constexpr double kUnwindingSecondsAtDeath = 0.3;

JobSetup set_up_job(const RunOptions& options, process::Workspace& workspace) {
  JobSetup setup{.job = {.command = options.program, .ranks = options.ranks, .environment = options.environment},
                 .server = options.server,
                 .poll = options.poll,
                 .evidence = workspace.claim("evidence"),
                 .output = options.output,
                 .errors = options.errors};
  fs::create_directory(setup.evidence);
  process::Job& job = setup.job;
  if (workspace.is_kept()) {
    setup.logs = workspace.claim("logs");
    fs::create_directory(setup.logs);
    collect_flight_records(setup.evidence, job.environment);
    write_evidence_manifest(workspace.claim("manifest.json").parent_path());
  } else {
    job.temporary = workspace.path();
  }
  if (options.ranks > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) {
    job.environment.emplace("OMP_NUM_THREADS", "1");
  }
  if (!options.python.empty() && process::is_python(job.command)) {
    job.command.insert(job.command.begin(), {options.python.string(), "-u"});
  }
  if (options.extension.prepare) {
    options.extension.prepare(workspace, job.environment);
  }
  job.environment[kWatchStepsVariable] = options.steps.poll ? "1" : "0";
  job.environment.merge(options.server != nullptr ? evidence_settings(setup.evidence, options.watch)
                                                  : evidence_environment(setup.evidence, options.watch));
  return setup;
}

// The evidence is taken while the ranks still run, so that the effects of ending them are not blamed on them.
// `processes` gets the status from their exits and output alone.
std::vector<report::Finding> gather_findings(LiveJob& job, CallAudit& audit, Ending ending, const RunOptions& options,
                                             JobStatus& processes) {
  processes = job.status();
  processes.hung = ending == Ending::kHung || ending == Ending::kOverdue;
  if (!job.all_ended()) {
    ask_python_ranks(job.evidence(), processes.hung);
  }
  JobStatus status = processes;
  if (ending != Ending::kFinished) {
    add_python_evidence(job.evidence(), status);
  }
  if (options.add_evidence) {
    options.add_evidence(status);
  }
  audit.conclude(status);
  std::vector<report::Finding> findings = first_failure(status);
  // Ranks that the program spawned for itself are not the launcher's processes.
  if (!findings.empty() && status.world == processes.world &&
      (status.hung || findings[0].cause == report::Cause::kHang || findings[0].cause == report::Cause::kUnknown)) {
    job.add_native_stacks(status, status.hung ? kUnwindingSecondsAtHang : kUnwindingSecondsAtDeath);
    findings = first_failure(status);
    for (RankStatus& rank : processes.ranks) {
      rank.native_stack = std::ranges::find(status.ranks, rank.rank, &RankStatus::rank)->native_stack;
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

// Writes the records that `rankwise triage` reads. A full disk must not cost the user the report.
void keep_records(const JobStatus& processes, double started, const fs::path& evidence, report::Report& report) {
  const std::string job = fmt::format("run {}", getpid());
  try {
    for (const RankStatus& status : processes.ranks) {
      write_rank_record({.launched = {status.rank, processes.world, job, base::host_name()},
                         .started = started,
                         .seen = base::unix_seconds(),
                         .hung = processes.hung,
                         .peak_memory = report.peak_memory[status.rank],
                         .status = status,
                         .folder = evidence});
    }
  } catch (const base::Error& error) {
    report.notes.emplace_back(error.what());
  }
}

}  // namespace

report::Report run_job(const RunOptions& options) {
  if (options.ranks < (options.extension.prepare ? 0 : 1)) {
    throw base::Error(fmt::format("cannot start {} ranks; give at least 1", options.ranks));
  }
  const bool is_test = options.server != nullptr;
  if (!is_test) {
    process::require_program(options.program);
    if (!options.out.empty() && fs::exists(options.program[0]) &&
        process::is_within(fs::canonical(options.program[0]), fs::weakly_canonical(fs::absolute(options.out)))) {
      throw base::Error(
          fmt::format("--out {} would replace {}; choose another folder", options.out.string(), options.program[0]));
    }
    process::catch_interrupts();
  }
  process::Workspace workspace(options.out);

  const double started = base::unix_seconds();
  LiveJob job(set_up_job(options, workspace));
  CallAudit audit(job.evidence());
  JobMonitor monitor(job, audit,
                     {.idle_seconds = options.hang_seconds,
                      .stall_seconds = options.hang_seconds,
                      .limit_seconds = options.limit_seconds,
                      .grace_seconds = options.grace_seconds,
                      .ends_at_fault = options.watch});

  report::Report report{.out = options.out};
  JobStatus processes;
  try {
    bool has_broken_rule = false;
    const Ending ending = monitor.watch([&] {
      if (options.poll) {
        options.poll();
      }
      has_broken_rule = options.steps.poll && options.steps.poll({job.evidence()});
      return has_broken_rule ? std::optional(Ending::kFailed) : std::nullopt;
    });
    audit.poll();
    if (has_broken_rule && !job.has_death() && !audit.has_fault()) {
      processes = job.status();
    } else {
      report.findings = gather_findings(job, audit, ending, options, processes);
    }
    if (ending == Ending::kFinished && !options.watch) {
      report.findings.clear();
    }
    if (ending == Ending::kFinished && report.findings.empty() && !is_test) {
      report.findings = findings_of_spawned_ranks(job.evidence(), options.ranks);
    }
    // The rank that the others happened to be waiting for is no culprit.
    if (ending == Ending::kOverdue && !report.findings.empty() && report.findings[0].cause == report::Cause::kHang) {
      report.findings[0].ranks.clear();
      report.findings[0].summary = fmt::format("still making calls at its time limit of {} s", options.limit_seconds);
    }
    report.verdict =
        ending == Ending::kFinished && report.findings.empty() ? report::Verdict::kOk : report::Verdict::kFailed;
    if (options.extension.read) {
      options.extension.read();
    }
    job.end(SIGTERM, kTerminationSeconds);
  } catch (const process::Interrupted& interruption) {
    processes = job.status();
    job.end(interruption.signal, kCheckpointSeconds);
  }
  std::ranges::transform(job.ranks(), std::back_inserter(report.peak_memory), &process::RankProcess::peak_memory);
  report.notes = job.notes();
  if (workspace.is_kept()) {
    keep_records(processes, started, job.evidence(), report);
  }
  process::throw_if_interrupted();

  if (options.watch) {
    report.compared = audit.checked();
    report.not_compared = audit.unchecked();
  }
  if (options.watch || report.verdict == report::Verdict::kFailed) {
    std::ranges::copy(audit.notes(), std::back_inserter(report.notes));
  }
  if (options.steps.conclude) {
    options.steps.conclude({job.evidence()}, report);
  }
  // A multi-rank test is watched whether or not it makes any call.
  if (options.watch && !is_test && report.verdict == report::Verdict::kOk && report.compared == 0 && !report.basis) {
    report.verdict = report::Verdict::kInconclusive;
    report.reason =
        "the job finished, but --watch could check no call; it sees those that Python ranks make through "
        "torch.distributed, so leave it out for any other program";
  }
  if (report.not_compared > 0) {
    report.unchecked.push_back({base::describe_count(report.not_compared, "call"),
                                "a rank's part of the call was never waited for, or is no longer in its log"});
  }
  if (options.extension.conclude) {
    options.extension.conclude(workspace, report);
  }
  return report;
}

}  // namespace rankwise::failure
