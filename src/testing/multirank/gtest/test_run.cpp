#include "testing/multirank/gtest/test_run.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "base/error.hpp"
#include "base/host.hpp"
#include "failure/blame/rank_details.hpp"
#include "failure/blame/traceback.hpp"
#include "failure/run/run.hpp"
#include "process/interrupt.hpp"
#include "process/workspace.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;
using End = failure::RankStatus::End;
using Kind = TestEvent::Kind;

constexpr double kDefaultTimeoutSeconds = 300;
constexpr double kGraceSeconds = 1;

double timeout_seconds() {
  const std::string text = base::variable("RANKWISE_TEST_TIMEOUT");
  if (text.empty()) {
    return kDefaultTimeoutSeconds;
  }
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds >= 0)) {
    throw base::Error(fmt::format("RANKWISE_TEST_TIMEOUT is \"{}\"; give seconds, or 0 to wait for ever", text));
  }
  return seconds;
}

// The command that runs one test. It keeps the arguments that are not GoogleTest's, which a user's `main` may need.
std::vector<std::string> command_for(const std::string& test) {
  std::vector<std::string> command{fs::read_symlink("/proc/self/exe")};
  std::ifstream words("/proc/self/cmdline");
  std::string word;
  std::getline(words, word, '\0');
  while (std::getline(words, word, '\0')) {
    if (!word.starts_with("--gtest_")) {
      command.push_back(word);
    }
  }
  command.push_back("--gtest_filter=" + test);
  if (test.starts_with("DISABLED_") || test.find(".DISABLED_") != std::string::npos) {
    command.emplace_back("--gtest_also_run_disabled_tests");
  }
  return command;
}

failure::RankError error_of(const TestEvent& failure) {
  failure::RankError error{.kind = failure::kind_of(failure.text), .text = message_of(failure), .time = failure.time};
  if (!failure.place.empty()) {
    error.where = fmt::format("{}:{}", failure.place, failure.line);
    // A failed assertion is the rank's own error even if it quotes a backend's, unless it caught the backend's
    // exception.
    if (failure.text.find("Actual: it throws") == std::string::npos) {
      const bool compares = failure.text.starts_with("Expected") || failure.text.starts_with("Value of") ||
                            failure.text.starts_with("The difference between");
      error.kind = compares ? failure::RankError::Kind::kComparison : failure::RankError::Kind::kOwn;
    }
  }
  return error;
}

// Makes each rank's first failure its error. A rank continues after a failed EXPECT, so that failure, which is shown
// anyway, must not replace a later crash or hang.
void add_failures(const std::vector<TestEvents>& events, failure::JobStatus& job) {
  for (failure::RankStatus& status : job.ranks) {
    const TestEvent* failure =
        status.rank < std::ssize(events) ? find_event(events[status.rank], Kind::kFailure) : nullptr;
    if (failure == nullptr) {
      continue;
    }
    const failure::RankError error = error_of(*failure);
    const bool is_consequence = error.kind >= failure::RankError::Kind::kLostPeer;
    if (is_consequence || status.end == End::kExited || (status.end == End::kAlive && !job.hung)) {
      status.error = error;
      status.last_lines.clear();
      // A user's `main` may return 0 whatever the tests' result.
      status.status = status.end == End::kExited && status.status == 0 ? 1 : status.status;
    }
  }
}

/// Counts ranks that skipped as finished. Returns whether any did, and every other failure follows from the skips.
bool clear_skip_statuses(const std::vector<TestEvents>& events, failure::JobStatus& job) {
  bool has_skip = false;
  for (failure::RankStatus& status : job.ranks) {
    if (status.end == End::kExited && status.status == kSkippedStatus && status.rank < std::ssize(events) &&
        find_event(events[status.rank], Kind::kSkip) != nullptr) {
      status.status = 0;
      has_skip = true;
    }
  }
  return has_skip && std::ranges::all_of(job.ranks, [](const failure::RankStatus& status) {
           return failure::has_finished(status) || failure::is_victim(status) ||
                  (status.end == End::kAlive && !status.error);
         });
}

// Exit statuses alone would pass a rank that calls exit(0) in the middle of the test, or never runs it.
void require_end_events(TestRun& run) {
  report::Finding finding{.cause = report::Cause::kExit, .summary = "exited with status 0 before the end of the test"};
  for (int rank = 0; rank < std::ssize(run.events); ++rank) {
    if (find_event(run.events[rank], Kind::kEnd) == nullptr) {
      finding.ranks.push_back(rank);
    }
  }
  if (run.report.verdict == report::Verdict::kOk && !finding.ranks.empty()) {
    run.report.verdict = report::Verdict::kFailed;
    run.report.findings = {finding};
  }
}

report::Report run_and_forward_signal(const failure::RunOptions& options) {
  const process::CallersSignals signals;
  try {
    return failure::run_job(options);
  } catch (const process::Interrupted& interruption) {
    signals.restore();
    std::error_code ignored;
    fs::remove_all(options.environment.at(kTestFolderVariable), ignored);
    std::raise(interruption.signal);
    throw;
  }
}

}  // namespace

std::string message_of(const TestEvent& failure) {
  constexpr std::string_view kPrefix = "C++ exception with description \"";
  const std::string& text = failure.text;
  const size_t end = text.rfind("\" thrown in ");
  if (failure.place.empty() && text.starts_with(kPrefix) && end != std::string::npos) {
    // c10::Error appends a backtrace of dozens of lines, which is cut off.
    const size_t frames = std::min(end, text.find("\nframe #0: "));
    return text.substr(kPrefix.size(), frames - kPrefix.size());
  }
  return text.substr(0, text.find_last_not_of('\n') + 1);
}

TestRun run_test_on_ranks(const std::string& test, int world) {
  const process::Workspace workspace({});
  TestRun run;
  const double timeout = timeout_seconds();
  failure::RunOptions options{.program = command_for(test),
                              .ranks = world,
                              .hang_seconds = timeout,
                              .environment = {{kTestFolderVariable, workspace.path()}, {kTestNameVariable, test}},
                              .limit_seconds = timeout,
                              .grace_seconds = kGraceSeconds};
  // These flags override the GTEST_ variables that the ranks inherit.
  options.program.insert(options.program.end(),
                         {"--gtest_repeat=1", "--gtest_output=", "--gtest_brief=0",
                          "--gtest_stream_result_to=", "--gtest_break_on_failure=0", "--gtest_throw_on_failure=0",
                          fmt::format("--gtest_catch_exceptions={:d}", GTEST_FLAG_GET(catch_exceptions)),
                          fmt::format("--gtest_random_seed={}", ::testing::UnitTest::GetInstance()->random_seed())});
  bool has_hung = false;
  bool is_skipped = false;
  options.add_evidence = [&](failure::JobStatus& job) {
    for (int rank = 0; rank < world; ++rank) {
      run.events.push_back(read_test_events(workspace.path(), rank));
    }
    add_failures(run.events, job);
    is_skipped = clear_skip_statuses(run.events, job);
    has_hung = job.hung;
  };
  std::fflush(nullptr);
  run.report = run_and_forward_signal(options);
  if (is_skipped) {
    run.report = {.verdict = report::Verdict::kOk};
    return run;
  }
  if (has_hung) {
    run.report.notes.push_back(fmt::format("a test may take {} s; RANKWISE_TEST_TIMEOUT sets that", timeout));
  }
  run.report.peak_memory.clear();
  run.report.command = command_for(test);
  require_end_events(run);
  return run;
}

}  // namespace rankwise::testing
