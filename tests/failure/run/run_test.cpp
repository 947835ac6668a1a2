#include "failure/run/run.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <chrono>
#include <csignal>
#include <cstring>

#include "failure/blame/finding_lines.hpp"

// C names, so that the frames are the same under every compiler.
extern "C" {
[[gnu::noinline, gnu::no_sanitize("undefined")]] void write_nowhere() {
  *static_cast<volatile int*>(nullptr) = 1;  // NOLINT
}

[[gnu::noinline]] int recurse(int depth) { return depth < 0 ? 0 : recurse(depth + 1) + 1; }

[[gnu::noinline]] void load_batch() { pause(); }

[[gnu::noinline]] void compute(double seconds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (std::chrono::steady_clock::now() < end) {
    for (int i = 0; i < 1000000; ++i) {
      asm volatile("");
    }
  }
}

[[gnu::noinline]] void MPI_Spinning_wait() { compute(60); }
}

namespace rankwise::failure {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Started with this variable, the test program is a native rank. Rank 1 behaves as it says, and the others wait.
[[maybe_unused]] const bool kRanAsRank = []() noexcept {
  const char* variable = std::getenv("RANKWISE_TEST_BEHAVIOUR");
  if (variable == nullptr) {
    return false;
  }
  const std::string_view behaviour = variable;
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  if (std::strcmp(std::getenv("RANK"), "1") != 0) {
    behaviour == "hang" ? MPI_Spinning_wait() : static_cast<void>(behaviour == "compute" ? sleep(2) : sleep(60));
  } else if (behaviour == "hang") {
    load_batch();
  } else if (behaviour == "compute") {
    compute(2.5);
  } else if (behaviour == "overflow") {
    const rlimit small{1 << 20, 1 << 20};
    setrlimit(RLIMIT_STACK, &small);
    recurse(0);
  } else if (behaviour == "abort") {
    std::abort();
  } else {
    write_nowhere();
  }
  _exit(0);
}();

report::Report run_native(const std::string& behaviour, const std::vector<std::string>& wrapper = {},
                          double hang_seconds = 0) {
  RunOptions options{.program = wrapper, .ranks = 2, .hang_seconds = hang_seconds, .output = -1, .errors = -1};
  options.program.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  options.environment["RANKWISE_TEST_BEHAVIOUR"] = behaviour;
  return run_job(options);
}

report::Report shell(const std::string& script, int ranks, double hang_seconds = 0) {
  return run_job(
      {.program = {"sh", "-c", script}, .ranks = ranks, .hang_seconds = hang_seconds, .output = -1, .errors = -1});
}

std::string detail(const report::Report& report, const std::string& label) {
  return line_of(report.findings.at(0), label);
}

MATCHER_P2(Blames, cause, ranks, "") {
  *result_listener << report::render_text(arg, false);
  return arg.verdict == report::Verdict::kFailed && arg.findings.size() == 1 &&
         to_string(arg.findings[0].cause) == cause && arg.findings[0].ranks == ranks;
}

TEST(Run, ACrashHasItsNativeFramesAndNoneOfTheHandlers) {
  const report::Report report = run_native("crash");
  EXPECT_THAT(report, Blames("signal", std::vector{1}));
  EXPECT_EQ(report.findings.at(0).summary, "killed by SIGSEGV");
  EXPECT_THAT(detail(report, "native"), testing::StartsWith("write_nowhere ("));
  EXPECT_EQ(detail(report, "victims"), "rank 0");
}

TEST(Run, AnOverflowedStackIsStillRead) {
  EXPECT_THAT(detail(run_native("overflow"), "native"), HasSubstr("recurse ("));
}

TEST(Run, ACrashBehindAShellIsASignal) {
  const report::Report report = run_native("abort", {"sh", "-c", "\"$0\"; exit $?"});
  EXPECT_THAT(report, Blames("signal", std::vector{1}));
  EXPECT_THAT(detail(report, "native"), HasSubstr("abort"));
}

TEST(Run, ACrashThatAShellSurvivesIsNoFailure) {
  EXPECT_EQ(run_native("crash", {"sh", "-c", "[ $RANK = 0 ] || \"$0\"; true"}).verdict, report::Verdict::kOk);
}

TEST(Run, ARankThatOthersSpinForIsHung) {
  const report::Report report = run_native("hang", {"sh", "-c", "\"$0\" | cat"}, 1);
  EXPECT_THAT(report, Blames("hang", std::vector{1}));
  EXPECT_THAT(report.findings.at(0).summary, HasSubstr("is stuck at load_batch"));
}

TEST(Run, ARankThatComputesInSilenceIsNotHung) {
  EXPECT_EQ(run_native("compute", {}, 1).verdict, report::Verdict::kOk);
}

TEST(Run, AStoppedRankIsNamed) {
  const report::Report report = shell("[ $RANK != 2 ] || kill -STOP $$; exec sleep 60", 3, 0.2);
  EXPECT_THAT(report, Blames("hang", std::vector{2}));
  EXPECT_THAT(report.findings.at(0).summary, HasSubstr("stopped"));
}

TEST(Run, EqualFailuresFoldAndTheDeathsThatItCausesAreNoFailures) {
  const report::Report report = shell("trap 'exit 9' TERM; [ $RANK -lt 2 ] || exit 3; sleep 60 & wait", 5);
  EXPECT_THAT(report, Blames("exit", (std::vector{2, 3, 4})));
  EXPECT_EQ(detail(report, "victims"), "ranks 0 and 1");
  EXPECT_EQ(detail(report, "then"), "");
}

TEST(Run, ASigkillAloneIsNotBlamedOnMemory) {
  EXPECT_THAT(shell("kill -KILL $$", 1), Blames("signal", std::vector{0}));
}

TEST(Run, ManyRanksPeakMemoryTakesOneLine) {
  rusage own{};  // A child's peak begins at the size of the process that it was forked from.
  getrusage(RUSAGE_SELF, &own);
  const std::string size = std::to_string(own.ru_maxrss + (200 << 10));
  const report::Report report = shell("[ $RANK != 40 ] || dd if=/dev/zero of=/dev/null count=1 bs=" + size + "K", 64);
  ASSERT_EQ(report.peak_memory.size(), 64);
  EXPECT_GT(report.peak_memory[40], 200 << 20);
  const std::string text = report::render_text(report, false);
  EXPECT_THAT(text, AllOf(HasSubstr("64 ranks finished"), HasSubstr("B (rank 40), median")));
  EXPECT_EQ(std::ranges::count(text, '\n'), 2);
}

}  // namespace
}  // namespace rankwise::failure
