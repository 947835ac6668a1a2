#include "rankwise/schedule.hpp"

#include <gmock/gmock.h>

#include <sstream>

#include "runtime/pipeline/schedule/balance.hpp"
#include "runtime/pipeline/schedule/simulation.hpp"

namespace rankwise {
namespace {

using testing::ElementsAre;
using Kind = Action::Kind;

Schedule parse(const std::vector<std::string>& lines) {
  std::vector<std::vector<Action>> lists;
  for (const std::string& line : lines) {
    lists.emplace_back();
    std::istringstream words(line);
    Action action;
    for (char kind = 0; words >> action.stage >> kind >> action.microbatch;) {
      action.kind = static_cast<Kind>(std::string("FBIW").find(kind));
      lists.back().push_back(action);
    }
  }
  return Schedule(lists);
}

auto Refuses(const std::string& text) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(text));
}

int most_in_flight(const Schedule& schedule, int rank) {
  int now = 0;
  int most = 0;
  for (const Action& action : schedule.actions(rank)) {
    now += action.kind == Kind::kForward ? 1 : action.kind == Kind::kBackwardInput ? 0 : -1;
    most = std::max(most, now);
  }
  return most;
}

TEST(Schedule, PrintsAsATimeline) {
  EXPECT_EQ(Schedule::one_f_one_b(2, 3).timeline(),
            "rank 0  0F0 0F1 .   .   0B0---- 0F2 0B1---- .   0B2----\n"
            "rank 1  .   1F0 1B0---- 1F1 1B1---- 1F2 1B2----\n");
  EXPECT_EQ(Schedule::zero_bubble(2, 3).timeline(),
            "rank 0  0F0 0F1 .   0I0 0W0 0F2 0I1 0W1 0I2 0W2\n"
            "rank 1  .   1F0 1I0 1F1 1I1 1W0 1F2 1I2 1W1 1W2\n");
}

TEST(Schedule, TheKnownOnesIdleAsTheirPapersSay) {
  for (const int ranks : {1, 2, 3, 4, 8}) {
    for (const int microbatches : {2 * ranks, 5 * ranks}) {
      const auto share = [&](double bubble) { return bubble / (microbatches + bubble); };
      EXPECT_NEAR(Schedule::gpipe(ranks, microbatches).idle_share(), share(ranks - 1), 1e-12);
      EXPECT_NEAR(Schedule::one_f_one_b(ranks, microbatches).idle_share(), share(ranks - 1), 1e-12);
      EXPECT_NEAR(Schedule::interleaved(ranks, microbatches, 4).idle_share(), share((ranks - 1) / 4.0), 1e-12);
      EXPECT_NEAR(Schedule::zero_bubble(ranks, microbatches).idle_share(), share((ranks - 1) / 3.0), 1e-12);
      EXPECT_NEAR(runtime::forward_only(Schedule::gpipe(ranks, 1), microbatches).idle_share(), share(ranks - 1), 1e-12);
    }
  }
}

TEST(Schedule, TheKnownOnesTakeAnyNumberOfMicrobatches) {
  for (int ranks = 1; ranks <= 6; ++ranks) {
    for (int microbatches = 1; microbatches <= 14; ++microbatches) {
      const Schedule interleaved = Schedule::interleaved(ranks, microbatches, 3);
      EXPECT_EQ(interleaved.microbatches(), microbatches);
      EXPECT_EQ(interleaved.stages(), 3 * ranks);
      EXPECT_TRUE(runtime::trains(interleaved));
      EXPECT_FALSE(runtime::trains(runtime::forward_only(interleaved, microbatches + 1)));
      for (int rank = 0; rank < ranks; ++rank) {
        EXPECT_EQ(runtime::forward_only(interleaved, 1).rank_of(ranks + rank), rank);
        EXPECT_EQ(most_in_flight(Schedule::gpipe(ranks, microbatches), rank), microbatches);
        EXPECT_EQ(most_in_flight(Schedule::one_f_one_b(ranks, microbatches), rank),
                  std::min(ranks - rank, microbatches));
        EXPECT_LE(most_in_flight(Schedule::zero_bubble(ranks, microbatches), rank), ranks);
      }
    }
  }
}

TEST(Schedule, ADeadlockIsRefusedWithWhatEachRankWaitsFor) {
  EXPECT_THAT([] { parse({"0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"}); },
              Refuses("deadlock: rank 0 waits in 0B0 for 1B0 of rank 1; rank 1 waits in 1F1 for 0F1 of rank 0"));
  EXPECT_THAT([] { parse({"0F0 0W0 0I0"}); }, Refuses("rank 0 waits in 0W0 for 0I0"));
  EXPECT_THAT([] { parse({"0B0 0F0"}); }, Refuses("rank 0 waits in 0B0 for 0F0"));
  EXPECT_EQ(parse({"0F0 3F0 3B0 0I0 0W0", "1F0 2F0 2I0 1B0 2W0"}).rank_of(3), 0);
}

TEST(Schedule, ListsThatAreIncompleteOrOutOfOrderAreRefused) {
  EXPECT_THAT([] { parse({}); }, Refuses("needs a rank"));
  EXPECT_THAT([] { parse({"0F0", ""}); }, Refuses("an action for every rank"));
  EXPECT_THAT([] { parse({"0F0", "2F0"}); }, Refuses("no rank has stage 1"));
  EXPECT_THAT([] { parse({"-1F0"}); }, Refuses("for stage -1"));
  EXPECT_THAT([] { parse({"0F0", "0F1"}); }, Refuses("stage 0 lies on ranks 0 and 1"));
  EXPECT_THAT([] { parse({"0F0 0F1 0B1 0B0"}); }, Refuses("has 0B1 where microbatch 0 is due"));
  EXPECT_THAT([] { parse({"0F0 0B0 0W0"}); }, Refuses("has 0W0 where microbatch 1 is due"));
  EXPECT_THAT([] { parse({"0F0 0F1", "1F0"}); }, Refuses("rank 1 lacks 1F1"));
  EXPECT_THAT([] { parse({"0F0", "1F0 1B0"}); }, Refuses("rank 0 lacks 0B0"));
  EXPECT_THAT([] { parse({"0F0 0I0"}); }, Refuses("rank 0 lacks 0W0"));
  EXPECT_THAT([] { Schedule::gpipe(2, 0); }, Refuses("got 2 ranks, 0 microbatches"));
  EXPECT_THAT([] { Schedule::interleaved(2, 1 << 30, 1 << 30); }, Refuses("more than 4194304 actions"));
}

TEST(Schedule, LayersAreDealtOutByTheirCosts) {
  EXPECT_THAT(runtime::balanced_stages({1, 1, 1, 1}, 2), ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(runtime::balanced_stages({0, 1, 1, 1, 3}, 2), ElementsAre(0, 0, 0, 0, 1));
  EXPECT_THAT(runtime::balanced_stages({9e300, 1, 1, 9e300}, 3).back(), 2);
  EXPECT_THAT(runtime::balanced_stages({9, 1, 1, 9}, 3), ElementsAre(0, 1, 1, 2));
  EXPECT_THAT(runtime::balanced_stages({0, 0, 0}, 2), ElementsAre(0, testing::_, 1));
  EXPECT_THAT(runtime::balanced_stages({1, 1, 1}, 5), ElementsAre(0, 1, 4));
}

}  // namespace
}  // namespace rankwise
