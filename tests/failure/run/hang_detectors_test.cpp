#include "failure/run/hang_detectors.hpp"

#include <gtest/gtest.h>

namespace rankwise::failure {
namespace {

TEST(StallClock, OnlyCallsAndTheOutputOfAwaitedRanksAreProgress) {
  StallClock clock;
  const Waits waits{{0, {.awaited = {1}}}, {1, {.awaited = {2}}}};
  clock.note_call(10);
  for (const int rank : {0, 1, 3}) {
    clock.note_output(rank, 50);
  }
  EXPECT_EQ(clock.stalled_for(waits, 60), 50);
  EXPECT_EQ(clock.stalled_for({}, 60), 10);
  clock.note_output(2, 55);
  EXPECT_EQ(clock.stalled_for(waits, 60), 5);
}

}  // namespace
}  // namespace rankwise::failure
