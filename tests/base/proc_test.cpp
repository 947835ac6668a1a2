#include "base/proc.hpp"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "base/wait_status.hpp"

namespace rankwise::base {
namespace {

TEST(Proc, ReadsAStoppedChildWhoseNameHasParentheses) {
  const pid_t child = fork_child();
  if (child == 0) {
    prctl(PR_SET_NAME, "a) R 1 (b");
    std::signal(SIGUSR1, [](int) {});
    std::raise(SIGSTOP);
    _exit(0);
  }
  waitpid(child, nullptr, WUNTRACED);
  const ProcStat stat = stat_of(child);
  const ProcStatus status = status_of(child);
  kill(child, SIGKILL);
  EXPECT_EQ(shell_status(wait_for(child)), 137);

  EXPECT_EQ(stat.name, "a) R 1 (b");
  EXPECT_EQ(stat.state, 'T');
  EXPECT_EQ(stat.parent, getpid());
  EXPECT_GE(stat.start, stat_of(getpid()).start);
  EXPECT_TRUE(status.is_stopped && status.handles(SIGUSR1) && !status.handles(SIGUSR2));
  EXPECT_GT(status.peak_memory, 0);
  EXPECT_EQ(stat_of(child).state, 'X');
  EXPECT_EQ(status_of(child).parent, 0);
}

}  // namespace
}  // namespace rankwise::base
