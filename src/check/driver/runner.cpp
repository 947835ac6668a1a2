#include "check/driver/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "check/driver/launched_rank.hpp"
#include "check/driver/launcher_command.hpp"
#include "check/driver/run_monitor.hpp"
#include "check/trace/writer.hpp"
#include "process/program.hpp"
#include "process/sandbox/redirected_files.hpp"
#include "process/sandbox/sandbox.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

constexpr double kIdleSeconds = 120;
// One rank may prepare data or compile in silence while the others wait. NCCL's own watchdog allows this long.
constexpr double kBusySeconds = 600;
constexpr double kLauncherEndingSeconds = 5;

bool uses_srun(const std::vector<std::string>& command) {
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(command);
  return launcher && launcher->name() == "srun";
}

// The keeper does this too, in case the check itself has been killed.
void clean_up(const process::Workspace& workspace) {
  std::error_code gone;
  for (const auto& run : fs::directory_iterator(workspace.path(), gone)) {
    process::remove_shared_memory(run.path() / "private");
  }
  if (!workspace.is_kept()) {
    process::remove_tree(workspace.path());
  }
}

std::map<std::string, std::string> server_environment(process::Workspace& workspace) {
  std::map<std::string, std::string> environment;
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

void throw_if_recorder_failed(const process::JobResult& result) {
  constexpr std::string_view kLead = "\nrankwise: ";
  for (const process::RankExit& exit : result.ranks) {
    if (const size_t at = exit.log_tail.rfind(kLead); at != std::string::npos && exit.exit_code == kRecorderFailed) {
      const std::string message = exit.log_tail.substr(at + kLead.size());
      throw base::Error(message.substr(0, message.find('\n')));
    }
  }
  if (!result.error.empty()) {
    throw base::Error(result.error);
  }
}

// The run so far, if all the ranks that a failure is blamed on had been stopped by the recorder.
std::vector<Run> runs_stopped_early(const fs::path& trace, const report::Finding& failure) {
  std::vector<Run> runs = failure.cause == report::Cause::kExit || failure.cause == report::Cause::kHang
                              ? read_trace(trace)
                              : std::vector<Run>{};
  const auto was_stopped = [&](int rank) {
    return !runs.empty() && runs.back().rank(rank) != nullptr && runs.back().rank(rank)->stopped;
  };
  return !failure.ranks.empty() && std::ranges::all_of(failure.ranks, was_stopped) ? std::move(runs)
                                                                                   : std::vector<Run>{};
}

}  // namespace

Runner::Runner(process::Workspace& workspace, const fs::path& python, const std::vector<std::string>& first,
               std::optional<double> hang_seconds, Progress progress)
    : workspace_(workspace),
      hang_seconds_(hang_seconds),
      progress_(std::move(progress)),
      environment_(server_environment(workspace)),
      server_(process::python_command(python, "serve", first), environment_, [&] { clean_up(workspace); }),
      protection_({.out = workspace.path(),
                   .trials = workspace.claim("trial"),
                   .command = first,
                   .has_outside_peers = uses_srun(first)}) {
  process::remove_tree(workspace.path() / "trial");
}

Recording Runner::record(const std::string& name, const Subject& subject, RecordSettings settings,
                         const std::function<bool(const fs::path&)>& is_enough) {
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(subject.command);
  settings.out = workspace_.claim(name);
  settings.spawns = subject.ranks == 0 || launcher;
  begin_trace(settings.out, {.command = subject.command, .steps = settings.steps, .noise_seed = settings.noise_seed});
  const fs::path private_dir = settings.out / "private";
  const bool uses_daemons = launcher && launcher->uses_daemons();
  process::Job job{.command = subject.command,
                   .ranks = subject.ranks,
                   .environment = protection_.environment(private_dir),
                   .log_dir = settings.out / "logs",
                   .sandbox = protection_.plan(private_dir),
                   // The processor time of ranks that a daemon starts cannot be seen from here.
                   .hang_seconds = uses_daemons ? 0 : hang_seconds_.value_or(kIdleSeconds),
                   .ending_seconds = uses_daemons ? kLauncherEndingSeconds : 0};
  fs::create_directory(job.log_dir);
  job.environment.insert(environment_.begin(), environment_.end());
  job.environment[kSettingsVariable] = to_text(settings);
  job.environment["PYTHONUNBUFFERED"] = "1";
  RunMonitor monitor(settings.out, settings.noise_seed == 0, hang_seconds_.value_or(kBusySeconds), job);
  if (uses_daemons) {
    job.command = launcher->with_wrapper(prepare_launched_ranks(job, settings.out));
  }

  const std::string ranks =
      subject.ranks == 0 ? "" : fmt::format(" on {} rank{}", subject.ranks, subject.ranks == 1 ? "" : "s");
  const process::JobResult result = server_.run(job, [&] {
    progress_(fmt::format("running {}{}", name, ranks));
    monitor.poll();
    if (is_enough && is_enough(settings.out)) {
      monitor.end_run();
    }
  });
  process::remove_shared_memory(private_dir);
  for (const std::string& note : protection_.notes(private_dir)) {
    if (std::ranges::count(notes_, note) == 0) {
      notes_.push_back(note);
    }
  }
  if (settings.noise_seed != 0) {  // Whatever it saved holds perturbed numbers.
    process::remove_tree(private_dir);
  }
  throw_if_recorder_failed(result);
  auto [failure, watched] = monitor.conclude(result);
  Recording recording{.runs = {}, .failure = std::move(failure), .excuse = {}, .watched = std::move(watched)};
  if (!recording.failure) {
    recording.runs = read_trace(settings.out);
    return recording;
  }
  // The program may have been the first to find the disk full.
  require_space(workspace_.path(), std::uintmax_t{1} << 16);
  recording.excuse = protection_.explain_failure(recording.failure->summary);
  recording.stopped_early = runs_stopped_early(settings.out, *recording.failure);
  return recording;
}

}  // namespace rankwise::check
