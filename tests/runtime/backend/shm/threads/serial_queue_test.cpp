#include "runtime/backend/shm/lane.hpp"

#include <future>
#include <latch>

#include "runtime/backend/shm/threads/thread_ranks.hpp"

namespace rankwise::shm {
namespace {

TEST(Lane, JobsRunOneAtATimeAndInOrderWhoeverRunsThem) {
  Lane lane;
  std::array<int, 4> last{};  // Guarded by nothing but the lane.
  int total = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        for (int i = 1; i <= 500; ++i) {
          const Lane::Job job = [&, thread, i] {
            EXPECT_EQ(++last.at(thread), i);
            ++total;
          };
          if (thread == 0) {
            lane.run(job);
          } else if (const Lane::Ticket ticket = lane.post(job); thread == 1) {
            lane.finish(ticket);
          } else if (thread == 2) {
            lane.hurry(ticket);
          }
        }
      });
    }
  }
  lane.stop();
  EXPECT_EQ(total, 2000);
}

TEST(Lane, AJobThatNobodyWaitsForRunsAlsoAfterARest) {
  Lane lane;
  for (const int rest : {0, 1, 5, 6, 20}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(rest));
    auto ran = std::make_shared<std::promise<void>>();
    std::future<void> future = ran->get_future();
    lane.post([ran] { ran->set_value(); });
    EXPECT_EQ(future.wait_for(kLong), std::future_status::ready);
  }
}

TEST(Lane, AWaitWithATimeoutLeavesTheJobRunning) {
  std::latch go_on(1);
  Lane lane;
  const Lane::Ticket ticket = lane.post([&] { go_on.wait(); });
  EXPECT_FALSE(lane.await(ticket, Timeout(10)));
  go_on.count_down();
  EXPECT_TRUE(lane.await(ticket, kLong));
}

}  // namespace
}  // namespace rankwise::shm
