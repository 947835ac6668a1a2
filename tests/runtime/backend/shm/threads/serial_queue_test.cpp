#include "runtime/backend/shm/serial_queue.hpp"

#include <latch>

#include "runtime/backend/shm/threads/thread_ranks.hpp"

namespace rankwise::runtime {
namespace {

TEST(SerialQueue, JobsRunOneAtATimeAndInOrderWhoeverRunsThem) {
  SerialQueue queue;
  std::array<int, 4> last{};  // Guarded only by the queue.
  int total = 0;
  on_threads(4, [&](int thread) {
    for (int i = 1; i <= 500; ++i) {
      const SerialQueue::Job job = [&, thread, i] {
        EXPECT_EQ(++last.at(thread), i);
        ++total;
      };
      if (thread == 0) {
        queue.run(job);
      } else if (const SerialQueue::Ticket ticket = queue.post(job); thread == 1) {
        queue.finish(ticket);
      } else if (thread == 2) {
        queue.expedite(ticket);
      }
    }
  });
  queue.stop();
  EXPECT_EQ(total, 2000);
}

TEST(SerialQueue, AJobThatNobodyWaitsForRunsAfterAnIdlePeriod) {
  SerialQueue queue;
  for (const int rest : {0, 1, 5, 6, 20}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(rest));
    auto ran = std::make_shared<std::promise<void>>();
    std::future<void> future = ran->get_future();
    queue.post([ran] { ran->set_value(); });
    EXPECT_EQ(future.wait_for(kLong), std::future_status::ready);
  }
}

TEST(SerialQueue, AWaitWithATimeoutLeavesTheJobRunning) {
  std::latch go_on(1);
  SerialQueue queue;
  const SerialQueue::Ticket ticket = queue.post([&] { go_on.wait(); });
  EXPECT_FALSE(queue.await(ticket, Timeout(10)));
  go_on.count_down();
  EXPECT_TRUE(queue.await(ticket, kLong));
}

}  // namespace
}  // namespace rankwise::runtime
