#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "failure/blame/first_failure.hpp"
#include "failure/collectives/call_audit.hpp"
#include "failure/collectives/call_log.hpp"
#include "process/scratch_folder.hpp"
#include "rankwise/gtest_ranks.hpp"

namespace rankwise {
namespace {

constexpr int kCalls = 3000;

// The log is small, so that it wraps many times while it is read.
constexpr size_t kLogBytes = 1 << 14;

failure::Call all_reduce(int world) {
  failure::Call call{
      .group = {.name = "0"}, .backend = "gloo", .operation = failure::Operation::kAllReduce, .dtype = "float32"};
  for (int rank = 0; rank < world; ++rank) {
    call.group.members.push_back(rank);
  }
  return call;
}

void make_calls(failure::CallLog& log, int world) {
  for (int i = 0; i < kCalls; ++i) {
    failure::Call call = all_reduce(world);
    log.enter(call);
    log.block(call.id);
    log.complete(call, {});
  }
}

// A child process makes the last rank's calls, because a rank that is killed would fail the test.
void make_calls_and_get_killed(const std::filesystem::path& folder, int world) {
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    failure::CallLog log(folder, {world - 1, world}, kLogBytes);
    make_calls(log, world);
    std::raise(SIGKILL);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  ASSERT_TRUE(WIFSIGNALED(status));
}

RANKWISE_TEST(CallsAcrossRanks, LogsThatAreReadWhileWrittenNameTheRankThatWasKilled, 2, 4) {
  const int last = world_size() - 1;
  std::optional<process::ScratchFolder> scratch;
  if (rank() == 0) {
    store()->set("folder", scratch.emplace().path.string());
  }
  const std::filesystem::path folder = store()->get_to_str("folder");
  failure::CallAudit audit(folder);
  std::optional<failure::CallLog> log;
  if (rank() == last) {
    make_calls_and_get_killed(folder, world_size());
  } else {
    make_calls(log.emplace(folder, failure::CallLogOwner{rank(), world_size()}, kLogBytes), world_size());
    failure::Call unanswered = all_reduce(world_size());
    log->enter(unanswered);
    log->block(unanswered.id);
  }
  store()->add("done", 1);
  while (store()->add("done", 0) < world_size()) {
    audit.poll();
  }

  failure::JobStatus job{.world = world_size(), .hung = true};
  audit.conclude(job);
  EXPECT_FALSE(job.fault) << job.fault->finding.summary;
  const std::vector<report::Finding> findings = failure::first_failure(job);
  store()->add("judged", 1);
  while (rank() == 0 && store()->add("judged", 0) < world_size()) {
    usleep(1000);
  }
  ASSERT_EQ(findings.size(), 1);
  EXPECT_THAT(findings[0].ranks, ::testing::ElementsAre(last));
}

}  // namespace
}  // namespace rankwise
