#include "check/driver/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <ranges>

#include "base/describe_count.hpp"
#include "base/error.hpp"
#include "base/host.hpp"
#include "check/driver/launched_rank.hpp"
#include "check/driver/launcher_command.hpp"
#include "check/driver/run_monitor.hpp"
#include "check/trace/writer.hpp"
#include "failure/evidence/python_ranks.hpp"
#include "failure/run/flight_records.hpp"
#include "operators/settings.hpp"
#include "process/interrupt.hpp"
#include "process/program.hpp"
#include "process/sandbox/redirected_files.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCache = "cache";
constexpr double kIdleSeconds = 120;
// One rank may prepare data or compile in silence while the others wait. NCCL's own watchdog allows this long.
constexpr double kBusySeconds = 600;
constexpr double kFailureGraceSeconds = 1;
constexpr double kLauncherEndingSeconds = 5;

bool has_ranks_elsewhere(const std::vector<std::string>& command) {
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(command);
  return launcher && (launcher->name() == "srun" || launcher->hosts() > 1);
}

// Runs in the fork server's supervisor at the end of the check, even if the check has been killed.
void clean_up(const process::Workspace& workspace) {
  std::error_code gone;
  for (const auto& run : fs::directory_iterator(workspace.path(), gone)) {
    process::remove_shared_memory(run.path() / "private");
  }
  process::remove_tree(workspace.is_kept() ? workspace.path() / kCache : workspace.path());
}

std::map<std::string, std::string> server_environment(process::Workspace& workspace) {
  // By this a rank knows whether a launcher has hidden the other ranks' GPUs from it.
  std::map<std::string, std::string> environment{{"RANKWISE_VISIBLE_DEVICES", base::variable("CUDA_VISIBLE_DEVICES")}};
  // Forked ranks share the server's string hashes. Fixing them makes the order of a set the same in every check.
  if (std::getenv("PYTHONHASHSEED") == nullptr) {
    environment["PYTHONHASHSEED"] = "0";
  }
  // A cache that does not exist yet would be private to each run, and each would download its model again.
  if (std::error_code ignored; !fs::exists(hub_cache(), ignored)) {
    environment["HF_HUB_CACHE"] = workspace.claim("downloads");
  }
  return environment;
}

void throw_if_recorder_failed(const failure::JobStatus& job) {
  constexpr std::string_view kLead = "rankwise: ";
  for (const failure::RankStatus& rank : job.ranks) {
    for (const std::string& line : rank.last_lines | std::views::reverse) {
      if (rank.end == failure::RankStatus::End::kExited && rank.status == kRecorderFailed && line.starts_with(kLead)) {
        throw base::Error(line.substr(kLead.size()));
      }
    }
  }
}

// A test runner catches the exception, and only prints it.
bool mentions_assertion(const fs::path& logs) {
  for (const auto& entry : fs::directory_iterator(logs)) {
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line);) {
      if (line.find("AssertionError") != std::string::npos) {
        return true;
      }
    }
  }
  return false;
}

// The run so far, if all the ranks that a failure is blamed on had been stopped by the recorder.
std::vector<Run> runs_stopped_early(const fs::path& trace, const report::Finding& failure) {
  const bool is_waiting = failure.cause == report::Cause::kExit || failure.cause == report::Cause::kHang;
  std::vector<Run> runs = is_waiting ? read_trace(trace) : std::vector<Run>{};
  const auto was_stopped = [&](int rank) {
    return !runs.empty() && runs.back().rank(rank) != nullptr && runs.back().rank(rank)->stopped;
  };
  return !failure.ranks.empty() && std::ranges::all_of(failure.ranks, was_stopped) ? std::move(runs)
                                                                                   : std::vector<Run>{};
}

}  // namespace

Runner::Runner(process::Workspace& workspace, const fs::path& python, const std::vector<std::string>& first,
               const process::Environment& environment, std::optional<double> hang_seconds, Progress progress)
    : workspace_(workspace),
      hang_seconds_(hang_seconds),
      progress_(std::move(progress)),
      environment_(server_environment(workspace)),
      server_(process::python_command(python, "serve", first), environment_, [&] { clean_up(workspace); }),
      protection_({.out = workspace.path(),
                   .trials = workspace.claim("trial"),
                   .command = first,
                   .has_outside_peers = has_ranks_elsewhere(first)}),
      cache_(workspace.claim(kCache)) {
  environment_.insert(environment.begin(), environment.end());
  process::remove_tree(workspace.path() / "trial");
  if (const std::optional<LauncherCommand> launcher = LauncherCommand::read(first); launcher && launcher->hosts() > 1) {
    other_hosts.emplace(workspace, launcher->hosts() - 1, first, progress_);
  }
}

void Runner::show(const std::string& activity) {
  progress_(activity);
  if (other_hosts) {
    other_hosts->keep_in_touch();
  }
}

Recording Runner::record(const std::string& name, const Subject& subject, RecordSettings settings,
                         const std::function<bool(const fs::path&)>& is_enough, const nlohmann::json& more_conditions) {
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(subject.command);
  settings.out = workspace_.claim(name);
  settings.cache = cache_;
  // A noise run holds only distances from its baseline, so it must not outlast that in a folder that is kept.
  while (const auto stale = noise_folders_.extract(settings.out)) {
    process::remove_tree(stale.mapped());
  }
  if (!settings.baseline.empty()) {
    noise_folders_.emplace(settings.baseline, settings.out);
  }
  settings.spawns = subject.ranks == 0 || launcher;
  Manifest manifest{subject.command, settings.steps, settings.noise_seed, conditions_of(settings)};
  manifest.conditions.update(more_conditions);
  begin_trace(settings.out, manifest);
  const fs::path private_dir =
      (subject.files_of.empty() ? settings.out : workspace_.path() / subject.files_of) / "private";
  const bool uses_daemons = launcher && launcher->uses_daemons();
  const std::string activity =
      fmt::format("running {}{}", name, subject.ranks == 0 ? "" : " on " + base::describe_count(subject.ranks, "rank"));
  failure::JobSetup setup{.job = {.command = subject.command,
                                  .ranks = subject.ranks,
                                  .environment = protection_.environment(private_dir),
                                  .sandbox = protection_.plan(private_dir),
                                  .merges_output = true},
                          .server = &server_,
                          .poll = [&] { progress_(activity); },
                          .evidence = settings.out / "evidence",
                          .logs = settings.out / "logs",
                          .catches_crashes = false};
  fs::create_directory(setup.evidence);
  fs::create_directory(setup.logs);
  process::Environment& environment = setup.job.environment;
  environment.insert(environment_.begin(), environment_.end());
  environment[kSettingsVariable] = to_text(settings);
  environment["PYTHONUNBUFFERED"] = "1";
  if (settings.ignores_assertions) {
    environment["RANKWISE_IGNORE_ASSERTIONS"] = "1";
  }
  if (settings.zoomed_step) {
    environment[operators::kSettingsVariable] = operators::to_text({.folder = settings.out / kOperatorsFolder,
                                                                    .keeps_reproducers = workspace_.is_kept(),
                                                                    .traced_step = *settings.zoomed_step});
  }
  if (PipedInput::exists()) {
    input_.begin_run(environment[kInputVariable] = settings.out / "input", setup.job.processes());
  }
  // A noise run changes the buffers of collectives on purpose, and reading them would wait for a delayed stream.
  const bool watches_data = settings.noise_seed == 0 && settings.delay == StreamDelay::kNone;
  environment.merge(failure::evidence_environment(setup.evidence, watches_data));
  failure::collect_flight_records(setup.evidence, environment);
  if (uses_daemons) {
    setup.job.command = launcher->with_wrapper(prepare_launched_ranks(setup.job, settings.out));
  }

  const bool uses_hosts = other_hosts && launcher && launcher->hosts() > 1;
  if (uses_hosts) {
    other_hosts->begin_run(prepare_launched_ranks(setup.job, settings.out), subject.command);
  }
  failure::LiveJob job(std::move(setup));
  RunMonitor monitor(settings.out, job,
                     {.idle_seconds = hang_seconds_.value_or(kIdleSeconds),
                      .stall_seconds = hang_seconds_.value_or(kBusySeconds),
                      .grace_seconds = kFailureGraceSeconds,
                      .sees_ranks = !uses_daemons && !uses_hosts});
  // Only the launcher can end the ranks that its daemons have started.
  const auto end_job = [&] { uses_daemons ? job.end(SIGTERM, kLauncherEndingSeconds) : job.end(SIGKILL, 0); };
  RunMonitor::Outcome outcome;
  try {
    outcome = monitor.watch([&] {
      show(activity);
      input_.pass_on();
      return is_enough && is_enough(settings.out);
    });
  } catch (const process::Interrupted&) {
    end_job();
    throw;
  }
  end_job();
  if (uses_hosts) {
    other_hosts->end_run();
  }
  process::remove_shared_memory(private_dir);
  process::remove_tree(settings.out / "input");
  for (const std::string& note : protection_.notes(private_dir)) {
    if (std::ranges::count(notes_, note) == 0) {
      notes_.push_back(note);
    }
  }
  if (settings.noise_seed != 0) {  // A noise run's checkpoints hold perturbed numbers.
    process::remove_tree(private_dir);
  }
  throw_if_recorder_failed(outcome.processes);
  if (!job.log_error().empty()) {
    throw base::Error(job.log_error());
  }
  Recording recording{.failure = std::move(outcome.failure), .collectives = std::move(outcome.collectives)};
  for (const failure::RankStatus& rank : outcome.processes.ranks | std::views::reverse) {
    recording.last_line = rank.last_lines.empty() ? recording.last_line : rank.last_lines.back();
  }
  if (!recording.failure) {
    recording.runs = read_trace(settings.out);
    // The logs of calls have been judged, and take megabytes for each rank.
    if (!recording.collectives.fault) {
      process::remove_tree(settings.out / "evidence");
    }
    return recording;
  }
  // The program may have been the first to find the disk full.
  require_space(workspace_.path(), std::uintmax_t{1} << 16);
  recording.inconclusive_reason = protection_.explain_failure(recording.failure->summary);
  recording.has_failed_assertion = mentions_assertion(settings.out / "logs") && !read_trace(settings.out).empty();
  has_seen_failed_assertion |= recording.has_failed_assertion;
  recording.stopped_early = runs_stopped_early(settings.out, *recording.failure);
  return recording;
}

}  // namespace rankwise::check
