#include "check/record.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "check/journal.hpp"
#include "launch/interrupt.hpp"
#include "launch/outer_launcher.hpp"
#include "launch/program.hpp"
#include "tensor/error.hpp"
#include "trace/writer.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

int run_to_end(std::vector<std::string> command, bool keep_stdout_free) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) {
    argv.push_back(word.data());
  }
  argv.push_back(nullptr);
  const pid_t child = ::fork();
  if (child < 0) {
    throw_errno("cannot start " + command[0]);
  }
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (keep_stdout_free) {
      ::dup2(STDERR_FILENO, STDOUT_FILENO);
    }
    ::execv(argv[0], argv.data());
    ::_exit(127);
  }
  // The signals' handler only sets a flag, so that the journal is still rolled back.
  catch_interrupts();
  int status = 0;
  try {
    while (::waitpid(child, &status, WNOHANG) == 0) {
      throw_if_interrupted();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  } catch (const Interrupted&) {
    ::kill(child, SIGKILL);
    ::waitpid(child, &status, 0);
    throw;
  }
  return status;
}

}  // namespace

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

  const int status = run_to_end(python_command(python, "record", program), keep_stdout_free);
  if (WIFEXITED(status) && WEXITSTATUS(status) == kRecorderFailed) {
    throw Error("the recording in " + shown + " is incomplete");
  }
  Report report{.verdict = Verdict::kOk, .out = shown};
  if (WIFSIGNALED(status) || WEXITSTATUS(status) != 0) {
    report.verdict = Verdict::kFailed;
    report.findings.push_back(
        {.cause = WIFSIGNALED(status) ? "signal" : "exit",
         // With other ranks about, this one may be only a victim.
         .ranks = world == 1 ? std::vector{rank} : std::vector<int>{},
         .summary = WIFSIGNALED(status) ? fmt::format("rank {} was killed: {}", rank, ::strsignal(WTERMSIG(status)))
                                        : fmt::format("rank {} exited with {}", rank, WEXITSTATUS(status))});
  } else if (logs("rank-", ".jsonl") == 0) {
    report.verdict = Verdict::kInconclusive;
    report.reason = "the program called no torch.nn.Module, so nothing was recorded";
  }
  return report;
}

}  // namespace rankwise
