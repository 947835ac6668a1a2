#include "blame/first_failure.hpp"

#include <gtest/gtest.h>

#include <csignal>

namespace rankwise {
namespace {

using Ranks = std::vector<int>;

constexpr const char* kCorrupt = "ValueError: batch holds a corrupt record";
constexpr const char* kClosed = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [::1]:4242";
constexpr const char* kTimeout = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 900ms";

std::string traceback(const std::string& exception, const std::string& prefix = "") {
  return prefix + "Traceback (most recent call last):\n" + prefix + "  File \"train.py\", line 9, in <module>\n" +
         prefix + "    main()\n" + prefix + "  File \"data.py\", line 41, in load\n" + prefix + exception + "\n";
}

RankExit raised(const std::string& exception, double seconds = 1) {
  return {.exit_code = 1, .seconds = seconds, .log_tail = traceback(exception)};
}

RankExit killed(const std::string& log = "") {
  return {.signal = SIGKILL, .ended_by_launcher = true, .seconds = 9, .log_tail = log};
}

Failure blame(std::vector<RankExit> ranks, bool hung = false) {
  for (size_t i = 0; i < ranks.size(); ++i) {
    ranks[i].rank = static_cast<int>(i);
  }
  return first_failure({.ranks = ranks, .hung = hung}).value_or(Failure{});
}

TEST(FirstFailure, CleanAndRequestedEndsAreNotFailures) {
  EXPECT_FALSE(first_failure({.ranks = {{.log_tail = traceback(kCorrupt)}}}));
  EXPECT_FALSE(first_failure({.ranks = {killed(), raised(kClosed)}, .ended_on_request = true}));
}

TEST(FirstFailure, AVictimThatExitsFirstIsNotBlamed) {
  const Failure failure = blame(
      {raised(kClosed, 1), killed(), {.exit_code = 1, .seconds = 2, .log_tail = traceback(kCorrupt, "[rank2]: ")}});
  EXPECT_EQ(failure.cause, "exception");
  EXPECT_EQ(failure.ranks, Ranks{2});
  EXPECT_EQ(failure.victims, (Ranks{0, 1}));
  EXPECT_EQ(failure.summary, kCorrupt);
  EXPECT_EQ(failure.where, "data.py:41 in load");
  EXPECT_EQ(failure.log_lines.back(), kCorrupt);
}

TEST(FirstFailure, EqualFailuresFoldAndTheEarliestLeads) {
  EXPECT_EQ(blame({raised("KeyError: 1", 3), raised(kCorrupt, 2), killed(traceback(kCorrupt))}).ranks, (Ranks{1, 2}));
}

TEST(FirstFailure, ASignalIsNamed) {
  const Failure failure = blame({raised(kClosed), {.signal = SIGSEGV, .seconds = 2}});
  EXPECT_EQ(failure.cause, "signal");
  EXPECT_EQ(failure.summary, "killed by SIGSEGV");
  EXPECT_EQ(failure.ranks, Ranks{1});
}

TEST(FirstFailure, ARankThatLingersAfterItsTracebackIsTheCulprit) {
  EXPECT_EQ(blame({raised(kTimeout), killed(traceback(kCorrupt))}).summary, kCorrupt);
  EXPECT_EQ(blame({killed(), killed(traceback(kCorrupt))}, true).ranks, Ranks{1});
}

TEST(FirstFailure, ARankThatLeavesEarlyIsTheCulpritOnlyIfItWasMissed) {
  const Failure failure = blame({raised(kClosed), {.seconds = 2}});
  EXPECT_EQ(failure.cause, "exit");
  EXPECT_EQ(failure.ranks, Ranks{1});
  EXPECT_EQ(blame({{.exit_code = 3, .seconds = 2}, {}}).ranks, Ranks{0});
}

TEST(FirstFailure, TheOneSilentRankBehindATimeoutIsHung) {
  const Failure failure = blame({raised(kTimeout), killed(), raised(kClosed, 2)});
  EXPECT_EQ(failure.cause, "hang");
  EXPECT_EQ(failure.ranks, Ranks{1});
}

TEST(FirstFailure, NobodyIsNamedWithoutEvidence) {
  EXPECT_EQ(blame({killed(), killed()}, true).cause, "hang");
  EXPECT_EQ(blame({killed(), killed()}, true).ranks, Ranks{});
  EXPECT_EQ(blame({raised(kClosed), raised(kClosed)}).cause, "unknown");
  EXPECT_EQ(blame({raised(kClosed), raised(kClosed)}).ranks, Ranks{});
  EXPECT_EQ(first_failure({.error = "no sandbox"}).value_or(Failure{}).summary, "no sandbox");
}

TEST(FirstFailure, AWatchdogsAbortIsAConsequence) {
  const RankExit aborted{.signal = SIGABRT, .log_tail = "[ProcessGroupNCCL.cpp:6] caught collective operation timeout"};
  EXPECT_EQ(blame({aborted, raised(kCorrupt)}).ranks, Ranks{1});
}

TEST(FirstFailure, ABrokenDownloadIsTheRanksOwnFailure) {
  EXPECT_EQ(blame({raised(kClosed), raised("ConnectionResetError: [Errno 104] Connection reset by peer")}).ranks,
            Ranks{1});
}

TEST(FirstFailure, HandledAndIgnoredExceptionsDoNotCount) {
  std::string log = traceback(kCorrupt);
  const std::string ignored = "Exception ignored in: <function Loader.__del__>\n" + traceback("OSError: closed");
  EXPECT_EQ(blame({{.exit_code = 1, .log_tail = log + ignored}}).summary, kCorrupt);
  for (int step = 0; step < 30; ++step) {
    log += "step done\n";
  }
  EXPECT_EQ(blame({killed(log)}, true).cause, "hang");
}

TEST(FirstFailure, ASyntaxErrorHasAPlaceButNoFunction) {
  const std::string log = "  File \"train.py\", line 3\n    x = (\n        ^\nSyntaxError: '(' was never closed\n";
  EXPECT_EQ(blame({{.exit_code = 1, .log_tail = log}}).where, "train.py:3");
}

}  // namespace
}  // namespace rankwise
