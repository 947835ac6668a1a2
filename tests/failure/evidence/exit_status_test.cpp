#include "failure/evidence/exit_status.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>

namespace rankwise::failure {
namespace {

TEST(ExitFinding, NamesTheSignal) {
  const report::Finding finding = exit_finding(2, W_EXITCODE(0, SIGSEGV), true);
  EXPECT_EQ(finding.cause, report::Cause::kSignal);
  EXPECT_EQ(finding.ranks, std::vector{2});
  EXPECT_EQ(finding.summary, "rank 2 was killed by SIGSEGV");
}

TEST(ExitFinding, BlamesNoRankThatMayBeAVictim) {
  const report::Finding finding = exit_finding(1, W_EXITCODE(7, 0), false);
  EXPECT_EQ(finding.cause, report::Cause::kExit);
  EXPECT_TRUE(finding.ranks.empty());
  EXPECT_EQ(finding.summary, "rank 1 exited with 7");
}

}  // namespace
}  // namespace rankwise::failure
