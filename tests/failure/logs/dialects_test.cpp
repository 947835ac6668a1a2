#include "failure/logs/dialects/dialects.hpp"

#include <gmock/gmock.h>

#include "failure/logs/line_parser.hpp"
#include "failure/logs/triaged.hpp"

namespace rankwise::failure {
namespace {

const std::string kWork = "step 1 loss 0.5\nstep 2 loss 0.4\nstep 3 loss 0.3\nstep 4 loss 0.2\n";

// What an old torchrun prints when the worker `failed` ends first, and it stops the others.
std::string torchrun(int failed, int status, const std::vector<int>& stopped, int first_rank = 0,
                     const std::string& prefix = "") {
  std::string text;
  for (const int local : stopped) {
    text += fmt::format(
        "{}WARNING:torch.distributed.elastic.multiprocessing.api:Sending process {} closing signal SIGTERM\n", prefix,
        500 + local);
  }
  return text + fmt::format(
                    "{0}ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: {1}) local_rank: {2} "
                    "(pid: {3}) of binary: python\n{0}Root Cause (first observed failure):\n{0}[0]:\n"
                    "{0}  rank      : {4} (local_rank: {2})\n{0}  exitcode  : {1} (pid: {3})\n",
                    prefix, status, failed, 500 + failed, first_rank + failed);
}

std::string watchdog(int rank, const std::string& operation, int size, int number = 7) {
  return fmt::format(
      "[E ProcessGroupNCCL.cpp:828] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={3}, "
      "OpType={1}, NumelIn={2}, NumelOut={2}, Timeout(ms)=600) ran for 601 milliseconds before timing out.\n",
      rank, operation, size, number);
}

std::string caught(const std::string& before, const std::string& exception) {
  return before + "\nTraceback (most recent call last):\n  File \"up.py\", line 3, in send\n    post()\n" + exception +
         "\n";
}

std::string dumped(int rank, const std::string& file) {
  return fmt::format(
      "Process {} timed out with traceback:\n\nCurrent thread 0x01 (most recent call first):\n"
      "  File \"common_distributed.py\", line 5 in _event_listener\n\nThread 0x02 (most recent call first):\n"
      "  File \"{}\", line 7 in work\n\n",
      rank, file);
}

std::string verdict_on(const std::string& log) { return outcome_of(triaged(log)); }

TEST(Dialects, EveryKeywordIsFoundAtEveryOffset) {
  for (size_t i = 0; i < dialects().size(); ++i) {
    const std::string keyword(dialects()[i].keyword);
    for (const char* before : {"", "x", "xy"}) {
      EXPECT_TRUE(keywords_in(before + keyword)[i]) << keyword;
    }
    EXPECT_FALSE(keywords_in(keyword.substr(1))[i]) << keyword;
  }
  EXPECT_TRUE(keywords_in("2026-01-02T03:04:05Z [rank3]: step 7 loss 0.25 error_rate 0.1").none());
}

TEST(Dialects, TracebacksWithoutRanksAreMatchedToEndsOnlyIfAllAreAlike) {
  EXPECT_EQ(verdict_on(kWork + raised("", "KeyError: 3") + torchrun(2, 1, {0, 1, 3})), "exception [2]");
  EXPECT_EQ(verdict_on(kWork + raised("", "KeyError: 3") + raised("", kLost) + torchrun(2, 1, {0, 1, 3})),
            "exception []");
  EXPECT_EQ(verdict_on(kWork + raised("", kLost) + torchrun(2, -11, {0, 1, 3})), "signal [2]");
}

TEST(Dialects, LocalRanksBecomeGlobalOnEachHost) {
  EXPECT_EQ(verdict_on(kWork + raised("0: [rank1]: ", kLost) + torchrun(1, 1, {0}, 0, "0: ") +
                       torchrun(1, -11, {0}, 2, "1: ") + "srun: error: a: task 0: Exited with exit code 1\n"),
            "signal [3]");
  EXPECT_EQ(verdict_on(kWork + raised("[default1]:", "KeyError: 3") + torchrun(1, 1, {0}, 8)), "exception [9]");
}

TEST(Dialects, ARankThatTorchrunNeitherStoppedNorListedLeftEarly) {
  EXPECT_EQ(verdict_on(kWork + raised(0, kLost) + torchrun(0, 1, {1, 3})), "exit [2]");
  EXPECT_EQ(verdict_on(kWork + raised(0, kLost) + torchrun(0, 1, {1, 2, 3})), "unknown []");
}

TEST(Dialects, OnlyASignalThatTheLauncherDidNotSendIsAFailure) {
  EXPECT_EQ(verdict_on(kWork + torchrun(1, -15, {0, 2})), "signal [1]");
  EXPECT_EQ(verdict_on(kWork + raised(0, "KeyError: 3") + torchrun(0, 1, {1}) +
                       "  rank      : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 501)\n"),
            "exception [0]");
}

TEST(Dialects, TheKernelsLineTurnsASigkillIntoMemory) {
  EXPECT_EQ(verdict_on(kWork + torchrun(1, -9, {0})), "signal [1]");
  EXPECT_EQ(verdict_on(kWork + torchrun(1, -9, {0}) + "[88.1] Out of memory: Killed process 501 (python)\n"),
            "memory [1]");
}

TEST(Dialects, ARestartThatEndsWellIsNoFailure) {
  const std::string attempt = kWork + raised(1, "KeyError: 3") +
                              "E0101 00:00:01.000000 40 api.py:1] failed (exitcode: 1) local_rank: 1 (pid: 51) of\n";
  EXPECT_EQ(verdict_on(attempt + kWork + "training finished\n"), "ok");
  EXPECT_EQ(verdict_on(attempt + kWork), "exception [1]");
}

TEST(Dialects, SpawnPassesOnItsChildsEnd) {
  const std::string name = "torch.multiprocessing.spawn.";
  EXPECT_EQ(verdict_on(raised("", name + "ProcessExitedException: process 2 terminated with signal SIGSEGV")),
            "signal [2]");
  EXPECT_EQ(verdict_on(raised("", "Exception: process 1 terminated with exit code 4")), "exit [1]");
  EXPECT_EQ(verdict_on(raised("", "Exception:") + "\n-- Process 3 terminated with the following error:\n" +
                       raised("", kLost)),
            "unknown []");
}

TEST(Dialects, MpiLaunchersNameTheRank) {
  EXPECT_EQ(
      verdict_on("mpirun noticed that process rank 2 with PID 0 on node a exited on signal 11 (Segmentation fault).\n"),
      "signal [2]");
  EXPECT_EQ(verdict_on("prterun noticed that process rank 1 with PID 9 on node a exited on\nsignal 6 (Aborted).\n"),
            "signal [1]");
  EXPECT_EQ(verdict_on("  Process name: [prterun-a-77@1,3]\n  Exit code:    7\n"), "exit [3]");
  EXPECT_EQ(verdict_on("=   RANK 0 PID 70 RUNNING AT a\n=   KILLED BY SIGNAL: 9 (Killed)\n"
                       "=   RANK 1 PID 71 RUNNING AT a\n=   KILLED BY SIGNAL: 11 (Segmentation fault)\n"),
            "signal [1]");
  EXPECT_EQ(verdict_on(raised("[0] ", kLost) + raised("[2] ", "KeyError: 3")), "exception [2]");
}

TEST(Dialects, SlurmsTimeLimitBlamesNoRank) {
  const report::Report report =
      triaged(kWork +
              "srun: Job step aborted: Waiting up to 32 seconds\n"
              "slurmstepd: error: *** STEP 5.0 ON a CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
              "srun: error: a: tasks 0-2: Terminated\nsrun: error: a: task 3: Killed\n");
  EXPECT_EQ(outcome_of(report), "unknown []");
  EXPECT_THAT(report.findings.at(0).summary, testing::HasSubstr("TIME LIMIT"));
  EXPECT_EQ(
      verdict_on("srun: error: a: task 5: Segmentation fault (core dumped)\nsrun: error: a: tasks 0-4: Terminated\n"),
      "signal [5]");
}

TEST(Dialects, LightningAndDeepSpeedNameOrImplyTheRank) {
  EXPECT_EQ(verdict_on("[rank: 2] Child process with PID 8 terminated with code -11. Forcefully terminating\nKilled\n"),
            "signal [2]");
  EXPECT_EQ(verdict_on("dist_world_size=3\n" + raised(0, kLost) + raised(2, kLost) +
                       "['python'] exits with return code = -9\n"),
            "signal [1]");
}

TEST(Dialects, WatchdogsThatDifferAtOneNumberShowAMismatchOfCalls) {
  const std::string two = watchdog(0, "ALLREDUCE", 8) + watchdog(1, "ALLREDUCE", 8);
  EXPECT_EQ(verdict_on(two + watchdog(2, "BROADCAST", 8)), "collective [2]");
  EXPECT_EQ(verdict_on(two + watchdog(2, "ALLREDUCE", 9)), "collective [2]");
  EXPECT_EQ(verdict_on(two + watchdog(2, "ALLREDUCE", 8)), "hang []");
  EXPECT_EQ(verdict_on(two + watchdog(3, "ALLREDUCE", 8)), "hang [2]");
  EXPECT_EQ(verdict_on(watchdog(0, "SEND", 8) + watchdog(1, "RECV", 8)), "hang []");
  EXPECT_EQ(verdict_on(watchdog(1, "ALLREDUCE", 8)), "hang []");
}

TEST(Dialects, AMonitoredBarrierNamesWhoIsAbsent) {
  EXPECT_EQ(verdict_on(raised(0, "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 900 ms")),
            "hang [1, 3]");
}

TEST(Dialects, TheRankThatReceivesTooMuchIsNotBlamed) {
  EXPECT_EQ(verdict_on(kWork +
                       "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n"
                       "  what():  [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 24 vs 16\n" +
                       torchrun(0, -6, {1, 2})),
            "collective []");
}

TEST(Dialects, AChainIsJudgedByWhatBeganIt) {
  const std::string link = "[rank1]: \n[rank1]: During handling of the above exception, another exception occurred:\n";
  EXPECT_EQ(verdict_on(raised(1, "KeyError: 3") + link + raised(1, kLost)), "exception [1]");
  EXPECT_EQ(verdict_on(raised(1, kLost) + link + raised(1, "ValueError: step failed")), "unknown []");
  const report::Report report =
      triaged(raised(1, "KeyError: Caught KeyError in DataLoader worker process 0.") +
              "[rank1]: Original Traceback (most recent call last):\n[rank1]:   File \"data.py\", "
              "line 4, in load\n[rank1]: KeyError: 3\n");
  EXPECT_EQ(outcome_of(report), "exception [1]");
  EXPECT_EQ(report.findings.at(0).summary, "KeyError: 3");
}

TEST(Dialects, LinesThatRanTogetherAreSplit) {
  EXPECT_EQ(verdict_on("[rank0]: Traceback (most recent call last):[rank1]: Traceback (most recent call last):\n"
                       "[rank0]:   File \"a.py\", line 1, in <module>[rank1]:   File \"a.py\", line 2, in <module>\n"
                       "[rank0]: " +
                       kLost + "[rank1]: KeyError: 3\n"),
            "exception [1]");
}

TEST(Dialects, ErrorsThatTheProgramSurvivedAreNoFailure) {
  EXPECT_EQ(verdict_on(caught("upload failed", "OSError: no route") + kWork), "ok");
  EXPECT_EQ(verdict_on(kWork + caught("Exception ignored in: <function f>", "OSError: closed")), "ok");
  EXPECT_EQ(verdict_on(kWork + caught("upload failed", "OSError: no route")), "exception []");
  EXPECT_EQ(verdict_on(caught("upload failed", "OSError: no route") + kWork + torchrun(1, -11, {0})), "signal [1]");
  EXPECT_EQ(verdict_on(raised(1, "KeyError: 3") + kWork + "Job finished\n"), "exception [1]");
}

TEST(Dialects, AHarnessTimeoutBlamesTheRankThatIsOutsideTheCollective) {
  const std::string inside = "/lib/python3/torch/distributed/distributed_c10d.py";
  EXPECT_EQ(
      verdict_on("test_a (__main__.T.test_a) ...\n" + dumped(0, inside) + dumped(1, "data.py") + dumped(2, inside) +
                 "Timing out after 300 seconds and killing subprocesses.\nERROR\nERROR: test_a (__main__.T.test_a)\n" +
                 raised("", "RuntimeError: Process 0 terminated or timed out after 300.1 seconds")),
      "hang [1]");
}

TEST(Dialects, ContinuousTestsNameTheRankAfterItsTraceback) {
  EXPECT_EQ(verdict_on("____ T.test_a ____\nE   RuntimeError: Exception in worker process:\n" +
                       raised("E   ", "KeyError: 3") +
                       "---- Captured log call ----\nWARNING  torch.testing:common_distributed.py:9 Detected failure "
                       "from Rank 2 in: T.test_a, skipping\n"),
            "exception [2]");
}

TEST(Dialects, TestsThatPassOrAreExpectedToFailLeaveNothing) {
  const std::string noise =
      raised(1, "KeyError: 3") + "Process 1 terminated with exit code 10, terminating remaining processes.\n";
  EXPECT_EQ(verdict_on("t.py::test_a\n" + noise + "XFAIL\n=== 1 xfailed in 2.0s ===\n"), "ok");
  EXPECT_EQ(verdict_on("t.py::test_a\n" + noise + "RERUN\nt.py::test_a PASSED\n=== 1 passed, 1 rerun in 2.0s ===\n"),
            "ok");
  EXPECT_EQ(verdict_on("test_a (m.T) ...\n" + noise + "ok\nRan 1 test in 2.0s\n\nOK\n"), "ok");
  EXPECT_EQ(verdict_on("t.py::test_a\n" + noise), "exception [1]");
}

TEST(Dialects, ARankFileNamesItsRank) {
  for (const char* pattern : {"logs/run/attempt_0/{}/stderr.log", "logs/rank-{}.err"}) {
    LogTriage triage;
    for (const int rank : {0, 1, 2}) {
      read_log_bytes(rank == 1 ? kWork : raised("", kWaited), fmt::format(fmt::runtime(pattern), rank), triage);
    }
    EXPECT_EQ(outcome_of(triage.report()), "hang [1]") << pattern;
  }
}

}  // namespace
}  // namespace rankwise::failure
