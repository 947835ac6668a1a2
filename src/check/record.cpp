#include "check/record.hpp"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "check/journal.hpp"
#include "launch/child.hpp"
#include "launch/outer_launcher.hpp"
#include "launch/program.hpp"
#include "tensor/error.hpp"
#include "trace/writer.hpp"

namespace rankwise {

namespace fs = std::filesystem;

Report record_rank(const fs::path& python, const std::vector<std::string>& program, RecordSettings settings,
                   bool keep_stdout_free) {
  require_program(program);
  const auto [rank, world, job, host] = launched_as();
  const std::string shown = settings.out;
  settings.out = fs::absolute(settings.out);
  begin_trace(settings.out, {.command = program, .steps = settings.steps, .noise_seed = settings.noise_seed});
  // Ranks of this launch may have begun already, but none with this number.
  const auto logs = [&](const std::string& prefix, const std::string& suffix) {
    return std::ranges::count_if(fs::directory_iterator(settings.out), [&](const fs::directory_entry& entry) {
      const std::string name = entry.path().filename();
      return name.starts_with(prefix) && name.ends_with(suffix);
    });
  };
  if (logs(fmt::format("rank-{}-of-", rank), ".jsonl") > 0) {
    throw Error(fmt::format("{} already holds a recording of rank {}; choose a new folder", shown, rank));
  }
  // Ranks of another launcher cannot share a sandbox, but those of one host can share a journal.
  settings.journal = settings.out / fmt::format("journal-{}", host);
  const Journal journal(settings.journal);
  ::setenv(kSettingsVariable, to_text(settings).c_str(), 1);
  ::setenv("PYTHONHASHSEED", "0", 0);

  const int status =
      run_child(python_command(python, "record", program), keep_stdout_free ? STDERR_FILENO : STDOUT_FILENO);
  if (WIFEXITED(status) && WEXITSTATUS(status) == kRecorderFailed) {
    throw Error("the recording in " + shown + " is incomplete");
  }
  Report report{.verdict = Verdict::kOk, .out = shown};
  if (WIFSIGNALED(status) || WEXITSTATUS(status) != 0) {
    report.verdict = Verdict::kFailed;
    report.findings.push_back(ending_of(rank, status, world == 1));
  } else if (logs("rank-", ".jsonl") == 0) {
    report.verdict = Verdict::kInconclusive;
    report.reason = "the program called no torch.nn.Module, so nothing was recorded";
  }
  return report;
}

}  // namespace rankwise
