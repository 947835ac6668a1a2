#include "run/run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "blame/call_audit.hpp"
#include "blame/first_failure.hpp"
#include "launch/interrupt.hpp"
#include "launch/program.hpp"
#include "launch/python_evidence.hpp"
#include "launch/workspace.hpp"
#include "run/live_job.hpp"
#include "run/vigil.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr double kTerminationSeconds = 0.2;
constexpr double kCheckpointSeconds = 30;  // As long as torchrun gives.
constexpr double kUnwindingSecondsAtHang = 3;
constexpr double kUnwindingSecondsAtDeath = 0.3;

JobFolders make_folders(Workspace& workspace) {
  JobFolders folders{.evidence = workspace.claim("evidence")};
  fs::create_directory(folders.evidence);
  if (workspace.is_kept()) {
    folders.logs = workspace.claim("logs");
    fs::create_directory(folders.logs);
  } else {
    folders.temporary = workspace.path();
  }
  return folders;
}

// All of it is taken while the ranks still run, so that nothing which their ending causes is held against them.
std::vector<Finding> gather_findings(LiveJob& job, CallAudit& audit, const fs::path& evidence, Ending ending,
                                     bool watch) {
  JobStory story = job.story();
  if (!job.all_ended()) {
    ask_python_ranks(evidence);
  }
  story.hung = ending == Ending::kHung;
  if (ending != Ending::kFinished) {
    add_python_evidence(evidence, story);
  }
  audit.conclude(story);
  if (ending == Ending::kFinished && !watch) {
    return {};
  }
  std::vector<Finding> findings = first_failure(story);
  if (!findings.empty() && (story.hung || findings[0].cause == "hang" || findings[0].cause == "unknown")) {
    job.add_native_stacks(story, story.hung ? kUnwindingSecondsAtHang : kUnwindingSecondsAtDeath);
    findings = first_failure(story);
  }
  return findings;
}

}  // namespace

Report run_job(const RunOptions& options) {
  if (options.ranks < 1) {
    throw Error(fmt::format("cannot start {} ranks; give at least 1", options.ranks));
  }
  require_program(options.program);
  catch_interrupts();
  Workspace workspace(options.out);
  const JobFolders folders = make_folders(workspace);
  CallAudit audit(folders.evidence);
  LiveJob job(options, folders);

  Report report{.out = options.out};
  try {
    const Ending ending = keep_vigil(job, audit, folders.evidence, options);
    report.findings = gather_findings(job, audit, folders.evidence, ending, options.watch);
    report.verdict = ending == Ending::kFinished && report.findings.empty() ? Verdict::kOk : Verdict::kFailed;
  } catch (const Interrupted& interruption) {
    job.end(interruption.signal, kCheckpointSeconds);
    throw;
  }
  job.end(SIGTERM, kTerminationSeconds);
  throw_if_interrupted();

  if (options.watch) {
    report.compared = audit.checked();
    report.not_compared = audit.unchecked();
  }
  if (options.watch || report.verdict == Verdict::kFailed) {
    report.notes = audit.notes();
  }
  if (options.watch && report.verdict == Verdict::kOk && report.compared + report.not_compared == 0) {
    report.notes.emplace_back("--watch saw no call; it sees those that Python ranks make through torch.distributed");
  }
  std::ranges::copy(job.notes(), std::back_inserter(report.notes));
  for (const RankProcess& rank : job.ranks()) {
    report.peak_memory.push_back(rank.peak_memory);
  }
  return report;
}

}  // namespace rankwise
