#include "check/driver/check.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.hpp"
#include "check/driver/launcher_command.hpp"
#include "check/driver/stages.hpp"
#include "process/program.hpp"
#include "report/escape.hpp"

namespace rankwise::check {
namespace {

// If a launcher such as torchrun starts the ranks, the reference is the same command with another number of ranks.
CheckOptions with_launchers_resolved(CheckOptions options) {
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(options.actual.command);
  if (launcher && options.actual.ranks > 1) {
    throw base::Error(
        fmt::format("{} starts the ranks itself; leave out -n, or give the script alone", launcher->name()));
  }
  options.actual.ranks = launcher ? 0 : options.actual.ranks;
  if (const std::optional<LauncherCommand> other = LauncherCommand::read(options.reference.command)) {
    const int count = std::max(options.reference.ranks, 1);
    const bool is_resized = !options.has_own_reference || options.reference.ranks > 1;
    options.reference.command = is_resized ? other->with_ranks(count) : options.reference.command;
    // For one process, accelerate sets none of the variables that init_process_group needs.
    options.reference.ranks = is_resized && count == 1 && other->name() == "accelerate" ? 1 : 0;
  } else if (launcher) {
    options.reference.ranks = std::max(options.reference.ranks, 1);
  }
  return options;
}

report::Report check_layouts(const CheckOptions& options, Runner& runner) {
  SharedRuns shared(runner.workspace());
  std::vector<report::Report> reports;
  for (const std::vector<std::string>& arguments : options.layouts) {
    CheckOptions own = options;
    own.actual.command.insert(own.actual.command.end(), arguments.begin(), arguments.end());
    report::Report& report = reports.emplace_back(check_layout(own, runner, &shared));
    report.arguments = report::shell_command(arguments);
    if (const std::filesystem::path trace = runner.workspace().path() / run_names::kActual; exists(trace)) {
      const std::filesystem::path kept =
          runner.workspace().claim(fmt::format("{}-{}", run_names::kActual, reports.size()));
      runner.workspace().is_kept() ? std::filesystem::rename(trace, kept) : process::remove_tree(trace);
    }
  }
  report::Report worst = std::ranges::max(reports, {}, [](const report::Report& report) {
    const int status = report::exit_status(report.verdict);
    return std::tuple(status == 1, status, report.verdict == Verdict::kConsistent, !report.warnings.empty(),
                      report.sensitivity);
  });
  worst.layouts = std::move(reports);
  return worst;
}

}  // namespace

std::variant<report::Report, LeadersReport> check(const CheckOptions& given, const Progress& progress) {
  process::require_program(given.actual.command);
  process::require_program(given.reference.command);
  require_apart(given);
  const std::optional<LauncherCommand> launcher = LauncherCommand::read(given.actual.command);
  const bool has_other_hosts = launcher && launcher->hosts() > 1;
  if (has_other_hosts && given.out.empty()) {
    throw base::Error(
        fmt::format("this {} command runs on {} hosts; start the check on each, with an --out DIR that all share",
                    launcher->name(), launcher->hosts()));
  }
  const CheckOptions options =
      given.resumes ? with_resumed_run(with_launchers_resolved(given)) : with_launchers_resolved(given);
  // The first host leads. If the hosts have no numbers, the first to lock the folder does.
  std::optional<process::Workspace> workspace;
  try {
    if (!has_other_hosts || launcher->host_number().value_or(0) == 0) {
      workspace.emplace(options.out);
    }
  } catch (const process::WorkspaceInUse&) {
    if (!has_other_hosts) {
      throw;
    }
  }
  if (!workspace) {
    return follow_leader(options.out, given.actual.command, progress);
  }
  Runner runner(*workspace, options.python, given.actual.command, options.environment, options.hang_seconds, progress);
  report::Report report =
      options.layouts.empty() ? check_layout(options, runner, nullptr) : check_layouts(options, runner);
  report.command = options.command_line;
  if (runner.other_hosts) {
    runner.other_hosts->finish(
        {report::render_text(report, false), report::render_json(report), report::exit_status(report, options.strict)});
  }
  return report;
}

}  // namespace rankwise::check
