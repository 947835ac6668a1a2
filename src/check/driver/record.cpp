#include "check/driver/record.hpp"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"
#include "check/driver/protection.hpp"
#include "check/trace/writer.hpp"
#include "failure/evidence/exit_status.hpp"
#include "process/child.hpp"
#include "process/outer_launcher.hpp"
#include "process/program.hpp"

namespace rankwise::check {

namespace fs = std::filesystem;

report::Report record_rank(const fs::path& python, const std::vector<std::string>& program, RecordSettings settings,
                           bool keep_stdout_free) {
  process::require_program(program);
  const auto [rank, world, job, host] = process::launched_as();
  const std::string shown = settings.out;
  settings.out = fs::absolute(settings.out);
  begin_trace(settings.out, {.command = program,
                             .steps = settings.steps,
                             .noise_seed = settings.noise_seed,
                             .conditions = conditions_of(settings)});
  // Other ranks of this launch may have written their logs already, but a log of this rank is from an earlier launch.
  const auto logs = [&](const std::string& prefix) {
    return std::ranges::count_if(fs::directory_iterator(settings.out), [&](const fs::directory_entry& entry) {
      const std::string name = entry.path().filename();
      return name.starts_with(prefix) && name.ends_with(".jsonl");
    });
  };
  if (logs(fmt::format("rank-{}-of-", rank)) > 0) {
    throw base::Error(fmt::format("{} already holds a recording of rank {}; choose a new folder", shown, rank));
  }
  const fs::path private_dir = settings.out / "private";
  const Protection protection(
      {.out = settings.out, .trials = private_dir, .command = program, .has_outside_peers = true});
  if (const auto reason = protection.refusal_reason()) {
    return {.verdict = report::Verdict::kInconclusive, .reason = *reason};
  }
  ::setenv(kSettingsVariable, to_text(settings).c_str(), 1);
  ::setenv("PYTHONHASHSEED", "0", 0);

  const int status =
      process::run_child(process::python_command(python, "record", program),
                         keep_stdout_free ? STDERR_FILENO : STDOUT_FILENO, [&] { protection.enter(private_dir); });
  if (WIFEXITED(status) && WEXITSTATUS(status) == kRecorderFailed) {
    throw base::Error("the recording in " + shown + " is incomplete");
  }
  report::Report report{.verdict = report::Verdict::kOk, .notes = protection.notes(private_dir), .out = shown};
  if (WIFSIGNALED(status) || WEXITSTATUS(status) != 0) {
    report.verdict = report::Verdict::kFailed;
    report.findings.push_back(failure::exit_finding(rank, status, world == 1));
  } else if (logs("rank-") == 0) {
    report.verdict = report::Verdict::kInconclusive;
    report.reason = "the program called no torch.nn.Module, so nothing was recorded";
  }
  return report;
}

std::vector<std::string> record_command(const RecordSettings& settings, const std::vector<std::string>& program) {
  std::vector<std::string> words{"rankwise",   "record",  "--out",
                                 settings.out, "--steps", settings.to_end ? "all" : std::to_string(settings.steps)};
  words.insert(words.end(), settings.keep_dropout ? 1 : 0, "--keep-dropout");
  words.insert(words.end(), settings.keep_kernels ? 1 : 0, "--keep-kernels");
  for (const auto& [option, values] :
       {std::pair("--include", &settings.include), {"--exclude", &settings.exclude}, {"--whole", &settings.whole}}) {
    for (const std::string& value : *values) {
      words.insert(words.end(), {option, value});
    }
  }
  words.insert(words.end(), program.begin(), program.end());
  return words;
}

}  // namespace rankwise::check
