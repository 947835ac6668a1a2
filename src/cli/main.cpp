#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <sstream>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/integers.hpp"
#include "base/wait_status.hpp"
#include "check/driver/launched_rank.hpp"
#include "check/driver/record.hpp"
#include "check/watch/job_watch.hpp"
#include "cli/arguments.hpp"
#include "failure/run/watch_rank.hpp"
#include "operators/command.hpp"
#include "process/child.hpp"
#include "process/interrupt.hpp"
#include "process/package_file.hpp"
#include "process/program.hpp"

namespace rankwise::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kBadUsage = 2;

// The interpreter that Rankwise is installed for. After `cmake --install`, also adds the package to PYTHONPATH.
fs::path find_python() {
  const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  if (const fs::path packages = bin.parent_path() / process::kOwnPackages; fs::exists(packages)) {
    ::setenv("PYTHONPATH", process::python_path_with(packages).c_str(), 1);
    return RANKWISE_BUILD_PYTHON;
  }
  // The installed command lies beside its environment's Python, except in a user or system prefix.
  std::vector<fs::path> candidates{bin / RANKWISE_PYTHON_NAME, RANKWISE_BUILD_PYTHON};
  std::error_code ignored;
  if (fs::equivalent(bin / "python", candidates.front(), ignored) || fs::exists(bin.parent_path() / "pyvenv.cfg")) {
    return bin / "python";
  }
  std::istringstream folders(base::variable("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    candidates.push_back(fs::absolute(fs::path(folder) / RANKWISE_PYTHON_NAME));
  }
  const auto found = std::ranges::find_if(
      candidates, [](const fs::path& candidate) { return ::access(candidate.c_str(), X_OK) == 0; });
  return found == candidates.end() ? candidates.front() : *found;
}

// Unless `python` has the PyTorch that Rankwise was built for, throws an Error that says how to rebuild.
void require_own_torch(const fs::path& python) {
  // Output before the marker comes from the user's start-up files, and is ignored.
  constexpr std::string_view kMarker = "rankwise cannot load: ";
  const std::string output =
      process::output_of(process::python_command(python, "torch-mismatch", {std::string(kMarker)}));
  if (const std::size_t at = output.find(kMarker); at != std::string::npos) {
    throw base::Error(output.substr(at + kMarker.size()));
  }
}

int count_devices(const std::string& kind) {
  // Output before the last line comes from the user's start-up files.
  const std::string output = process::output_of(process::python_command(find_python(), "count", {kind}));
  return base::leading_integer(output.substr(output.rfind('\n') + 1));
}

// The interpreter for a program that is recorded or watched, which needs the PyTorch that Rankwise was built for.
fs::path python_to_observe(const std::vector<std::string>& program) {
  fs::path python = find_python();
  if (process::is_python(program)) {
    process::require_program(program);
    require_own_torch(python);
  }
  return python;
}

std::variant<report::Report, check::LeadersReport> run_check(check::CheckOptions options,
                                                             const std::vector<std::string>& command_line,
                                                             bool strict) {
  options.command_line = command_line;
  options.strict = strict;
  options.python =
      python_to_observe((process::is_python(options.actual.command) ? options.actual : options.reference).command);
  process::catch_interrupts();
  ProgressLine line;
  return check::check(options, [&](const std::string& activity) {
    process::throw_if_interrupted();
    line.show(activity);
  });
}

report::Report run_ranks(RunRequest request, const Outputs& outputs) {
  failure::RunOptions& job = request.options;
  if (request.uses_python) {
    job.python = job.watch || request.operators ? python_to_observe(job.program) : find_python();
  }
  job.output = outputs.json == "-" ? STDERR_FILENO : STDOUT_FILENO;
  if (request.operators) {
    return operators::judge_job(job, *request.operators);
  }
  job.steps = job.watch ? check::watch_whole_job() : failure::StepWatch{};
  return failure::run_job(job);
}

// `record --watch` passes on the program's output and exit status unchanged, for the outer launcher to act on.
[[noreturn]] void watch(const RecordOptions& options, const Outputs& outputs) {
  const failure::WatchedRank rank =
      failure::watch_rank({options.program, options.settings.out, python_to_observe(options.program),
                           outputs.json == "-", check::watch_and_save()});
  outputs.write_files(rank.report);
  base::end_like(rank.wait_status);
}

int run(const std::vector<std::string>& words) {
  if (!words.empty() && words[0] == check::kLaunchedRankCommand) {
    check::become_launched_rank({words.begin() + 1, words.end()});
  }
  const Invocation invocation = parse_arguments(words, count_devices);
  if (!invocation.ignored.empty()) {
    print_error(
        fmt::format("ignoring torchrun's {}; --out DIR keeps each rank's log", fmt::join(invocation.ignored, ", ")));
  }
  invocation.outputs.require_writable(invocation.inputs);
  std::vector<std::string> command_line = words;
  command_line.insert(command_line.begin(), "rankwise");
  report::Report report;
  if (const auto* check = std::get_if<check::CheckOptions>(&invocation.command)) {
    auto result = run_check(*check, command_line, invocation.outputs.strict);
    if (const auto* leaders = std::get_if<check::LeadersReport>(&result)) {
      invocation.outputs.write(leaders->text, leaders->json);
      return leaders->status;
    }
    report = std::get<report::Report>(std::move(result));
  } else if (const auto* job = std::get_if<RunRequest>(&invocation.command)) {
    report = run_ranks(*job, invocation.outputs);
  } else if (const auto* links = std::get_if<failure::LinksOptions>(&invocation.command)) {
    const fs::path python = find_python();
    require_own_torch(python);
    const std::optional<report::Report> tested = failure::test_links(*links, python);
    if (!tested) {
      return 0;
    }
    report = *tested;
  } else if (const auto* triage = std::get_if<failure::TriageOptions>(&invocation.command)) {
    failure::TriageOptions options = *triage;
    options.steps = check::judge_saved_steps();
    report = failure::triage(options, find_python);
  } else if (const auto* diff = std::get_if<check::DiffOptions>(&invocation.command)) {
    report = check::diff(*diff, find_python());
  } else if (const auto* record = std::get_if<RecordOptions>(&invocation.command)) {
    if (record->watch) {
      watch(*record, invocation.outputs);
    }
    report = check::record_rank(python_to_observe(record->program), record->program, record->settings,
                                invocation.outputs.json == "-");
  } else {
    return 0;
  }
  // `triage` may have found the command that reproduces a log's failure. That is more useful than our own command line.
  if (report.command.empty()) {
    report.command = std::move(command_line);
  }
  // Under another launcher every rank would print the same line.
  if (report.verdict == report::Verdict::kOk && report.notes.empty() &&
      std::holds_alternative<RecordOptions>(invocation.command)) {
    invocation.outputs.write_files(report);
  } else {
    invocation.outputs.write(report);
  }
  return report::exit_status(report, invocation.outputs.strict);
}

}  // namespace
}  // namespace rankwise::cli

int main(int argc, char** argv) {
  try {
    return rankwise::cli::run({argv + 1, argv + argc});
  } catch (const rankwise::process::Interrupted& interruption) {
    rankwise::cli::print_error("interrupted; the program's processes have been ended");
    return rankwise::base::kShellSignalBase + interruption.signal;
  } catch (const std::bad_alloc&) {
    rankwise::cli::print_error(
        "out of memory in Rankwise's own analysis; record less with --steps, --include or --exclude, or raise the "
        "limit on memory");
    return rankwise::cli::kBadUsage;
  } catch (const std::exception& error) {
    rankwise::cli::print_error(error.what());
    return rankwise::cli::kBadUsage;
  }
}
