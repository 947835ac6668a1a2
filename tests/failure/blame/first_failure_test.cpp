#include "failure/blame/first_failure.hpp"

#include <gtest/gtest.h>

#include <csignal>

#include "failure/blame/finding_lines.hpp"
#include "failure/evidence/exit_status.hpp"

namespace rankwise::failure {
namespace {

using report::Cause;
using Ranks = std::vector<int>;

constexpr const char* kCorrupt = "ValueError: batch holds a corrupt record";
constexpr const char* kClosed = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [::1]:4242";
constexpr const char* kTimeout = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 900ms";

std::string traceback(const std::string& exception, const std::string& prefix = "") {
  return prefix + "Traceback (most recent call last):\n" + prefix + "  File \"train.py\", line 9, in <module>\n" +
         prefix + "    main()\n" + prefix + "  File \"data.py\", line 41, in load\n" + prefix + exception + "\n";
}

RankExit exit_raising(const std::string& exception, double seconds = 1) {
  return {.exit_code = 1, .seconds = seconds, .log_tail = traceback(exception)};
}

RankExit killed(const std::string& log = "") {
  return {.signal = SIGKILL, .ended_by_launcher = true, .seconds = 9, .log_tail = log};
}

JobStatus job_of(const std::vector<RankExit>& exits, bool hung = false) {
  JobStatus job{.world = static_cast<int>(exits.size()), .hung = hung};
  std::ranges::transform(exits, std::back_inserter(job.ranks), status_of_exit);
  return job;
}

report::Finding blame(std::vector<RankExit> ranks, bool hung = false) {
  for (size_t i = 0; i < ranks.size(); ++i) {
    ranks[i].rank = static_cast<int>(i);
  }
  return first_failure(job_of(ranks, hung)).at(0);
}

TEST(FirstFailure, ACleanEndIsNoFailureWhateverWasPrinted) {
  EXPECT_TRUE(first_failure(job_of({{.log_tail = traceback(kCorrupt)}})).empty());
}

TEST(FirstFailure, AVictimThatExitsFirstIsNotBlamed) {
  const report::Finding failure = blame({exit_raising(kClosed, 1),
                                         killed(),
                                         {.exit_code = 1, .seconds = 2, .log_tail = traceback(kCorrupt, "[rank2]: ")}});
  EXPECT_EQ(failure.cause, Cause::kException);
  EXPECT_EQ(failure.ranks, Ranks{2});
  EXPECT_EQ(line_of(failure, "victims"), "ranks 0 and 1");
  EXPECT_EQ(failure.summary, kCorrupt);
  EXPECT_EQ(line_of(failure, "raised at"), "data.py:41 in load");
  EXPECT_TRUE(line_of(failure, "log").ends_with(kCorrupt));
}

TEST(FirstFailure, EqualFailuresFoldAndTheEarliestLeads) {
  EXPECT_EQ(blame({exit_raising("KeyError: 1", 3), exit_raising(kCorrupt, 2), killed(traceback(kCorrupt))}).ranks,
            (Ranks{1, 2}));
}

TEST(FirstFailure, AThreadsErrorExplainsAHangOnlyOnTheRankThatIsStuck) {
  const auto blame_with_dead_thread_on = [](int rank) {
    JobStatus job = job_of({exit_raising(kTimeout), killed()});
    job.ranks[1].rank = 1;
    job.ranks[rank].thread_error = RankError{.text = kCorrupt};
    return first_failure(job).at(0);
  };
  EXPECT_EQ(blame_with_dead_thread_on(1).summary, kCorrupt);
  EXPECT_EQ(blame_with_dead_thread_on(1).ranks, Ranks{1});
  EXPECT_EQ(blame_with_dead_thread_on(0).cause, Cause::kHang);
  EXPECT_EQ(blame_with_dead_thread_on(0).ranks, Ranks{1});
}

TEST(FirstFailure, ARankInRpcsShutdownWaitsAndAStackShowsWhatConcernsTheProgram) {
  const std::string wait = "/usr/lib/python3.13/threading.py:359 in wait";
  const JobStatus job{
      .ranks = {{.rank = 0,
                 .end = RankStatus::End::kAlive,
                 .python_stack = {wait, "torch/distributed/rpc/api.py:1 in f"}},
                {.rank = 1, .end = RankStatus::End::kAlive, .python_stack = {wait, "a.py:2 in g", "<string>:1 in h"}}},
      .hung = true};
  const report::Finding failure = first_failure(job).at(0);
  EXPECT_EQ(failure.ranks, Ranks{1});
  EXPECT_EQ(line_of(failure, "stack"), "threading.py:359 in wait\na.py:2 in g");
}

TEST(FirstFailure, ASignalIsNamed) {
  const report::Finding failure = blame({exit_raising(kClosed), {.signal = SIGSEGV, .seconds = 2}});
  EXPECT_EQ(failure.cause, Cause::kSignal);
  EXPECT_EQ(failure.summary, "killed by SIGSEGV");
  EXPECT_EQ(failure.ranks, Ranks{1});
}

TEST(FirstFailure, ARankStillRunningAfterItsTracebackIsTheCulprit) {
  EXPECT_EQ(blame({exit_raising(kTimeout), killed(traceback(kCorrupt))}).summary, kCorrupt);
  EXPECT_EQ(blame({killed(), killed(traceback(kCorrupt))}, true).ranks, Ranks{1});
}

TEST(FirstFailure, ARankThatExitsEarlyIsTheCulpritOnlyIfAPeerNeededIt) {
  const report::Finding failure = blame({exit_raising(kClosed), {.seconds = 2}});
  EXPECT_EQ(failure.cause, Cause::kExit);
  EXPECT_EQ(failure.ranks, Ranks{1});
  EXPECT_EQ(blame({{.exit_code = 3, .seconds = 2}, {}}).ranks, Ranks{0});
}

TEST(FirstFailure, TheOneSilentRankBehindATimeoutIsHung) {
  const report::Finding failure = blame({exit_raising(kTimeout), killed(), exit_raising(kClosed, 2)});
  EXPECT_EQ(failure.cause, Cause::kHang);
  EXPECT_EQ(failure.ranks, Ranks{1});
}

TEST(FirstFailure, NobodyIsNamedWithoutEvidence) {
  EXPECT_EQ(blame({killed(), killed()}, true).cause, Cause::kHang);
  EXPECT_EQ(blame({killed(), killed()}, true).ranks, Ranks{});
  EXPECT_EQ(blame({exit_raising(kClosed), exit_raising(kClosed)}).cause, Cause::kUnknown);
  EXPECT_EQ(blame({exit_raising(kClosed), exit_raising(kClosed)}).ranks, Ranks{});
}

TEST(FirstFailure, AWatchdogsAbortIsAConsequence) {
  const RankExit aborted{.signal = SIGABRT, .log_tail = "[ProcessGroupNCCL.cpp:6] caught collective operation timeout"};
  EXPECT_EQ(blame({aborted, exit_raising(kCorrupt)}).ranks, Ranks{1});
}

TEST(FirstFailure, ABrokenDownloadIsTheRanksOwnFailure) {
  EXPECT_EQ(
      blame({exit_raising(kClosed), exit_raising("ConnectionResetError: [Errno 104] Connection reset by peer")}).ranks,
      Ranks{1});
}

TEST(FirstFailure, HandledAndIgnoredExceptionsDoNotCount) {
  std::string log = traceback(kCorrupt);
  const std::string ignored = "Exception ignored in: <function Loader.__del__>\n" + traceback("OSError: closed");
  EXPECT_EQ(blame({{.exit_code = 1, .log_tail = log + ignored}}).summary, kCorrupt);
  for (int step = 0; step < 30; ++step) {
    log += "step done\n";
  }
  EXPECT_EQ(blame({killed(log)}, true).cause, Cause::kHang);
}

TEST(FirstFailure, ASyntaxErrorHasAPlaceButNoFunction) {
  const std::string log = "  File \"train.py\", line 3\n    x = (\n        ^\nSyntaxError: '(' was never closed\n";
  EXPECT_EQ(line_of(blame({{.exit_code = 1, .log_tail = log}}), "raised at"), "train.py:3");
}

TEST(FirstFailure, FailuresAtOnePlaceFoldAndOthersStandApart) {
  const auto findings = first_failure(job_of({{0, 1, 0, false, 2, traceback("KeyError: 0")},
                                              {1, 1, 0, false, 1, traceback("KeyError: 1")},
                                              {.rank = 2, .signal = SIGSEGV, .seconds = 3},
                                              {.rank = 3, .exit_code = 2, .seconds = 4}}));
  ASSERT_EQ(findings.size(), 2U);
  EXPECT_EQ(findings[0].ranks, (Ranks{0, 1}));
  EXPECT_EQ(line_of(findings[0], "then"), "rank 3: exited with status 2");
  EXPECT_EQ(findings[1].ranks, Ranks{2});
}

TEST(FirstFailure, NativeRanksThatGiveUpAfterAPeerAreNotCulprits) {
  const RankExit follower{.exit_code = 1, .seconds = 1.001, .log_tail = "peer 1 is gone"};
  EXPECT_EQ(blame({follower, {.exit_code = 1, .seconds = 1, .log_tail = "bad config"}}).ranks, Ranks{1});
  EXPECT_EQ(blame({follower, {.signal = SIGSEGV, .seconds = 1.002}}).ranks, Ranks{1});
  EXPECT_EQ(blame({follower, {.signal = SIGSEGV, .seconds = 1.2}}).ranks, Ranks{0});
  EXPECT_EQ(blame({{.signal = SIGPIPE, .seconds = 1}, follower}).ranks, Ranks{1});
}

TEST(FirstFailure, MemoryIsNamedOnlyOnEvidence) {
  RankStatus status{.end = RankStatus::End::kSignalled, .status = SIGKILL};
  EXPECT_EQ(first_failure({.ranks = {status}}).at(0).cause, Cause::kSignal);
  status.killed_for_memory = "the kernel's log names it";
  EXPECT_EQ(first_failure({.ranks = {status}}).at(0).cause, Cause::kMemory);
  EXPECT_EQ(blame({exit_raising("torch.OutOfMemoryError: CUDA out of memory")}).cause, Cause::kMemory);
}

TEST(FirstFailure, StacksTellTheStuckRankFromThoseThatWait) {
  const auto alive = [](int rank, const std::string& frame) {
    return RankStatus{.rank = rank, .end = RankStatus::End::kAlive, .python_stack = {frame, "train.py:3 in main"}};
  };
  const std::string joining = "site-packages/torch/distributed/rendezvous.py:9 in _create_c10d_store";
  JobStatus job{.ranks = {alive(0, joining), alive(1, "data.py:7 in scan"), alive(2, joining)}, .hung = true};
  EXPECT_EQ(first_failure(job).at(0).ranks, Ranks{1});
  EXPECT_EQ(first_failure(job).at(0).summary, "is stuck at data.py:7 in scan");
  job.ranks[1] = alive(1, joining);
  EXPECT_EQ(first_failure(job).at(0).ranks, Ranks{});
  job.ranks[2].frozen = true;
  EXPECT_EQ(first_failure(job).at(0).ranks, Ranks{2});
}

}  // namespace
}  // namespace rankwise::failure
