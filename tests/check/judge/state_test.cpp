#include "check/synthetic_job.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check::synthetic {
namespace {

using State = SyntheticJob;

TEST_F(State, AWrongMomentIsNamedWithItsParameterAndRank) {
  add_state({.kind = "optimizer_state", .name = "layers.1.weight", .slot = "exp_avg"});
  EXPECT_EQ(outcome(), "rounding");
  scale_by(0)(ranks_[1].at("optimizer_state", 1, "layers.1.weight"));
  EXPECT_EQ(outcome(), "step 0 state layers.1.weight.exp_avg replicas 1");
}

TEST_F(State, APartOfAMomentThatNoRankHoldsIsListed) {
  add_state({.kind = "optimizer_state", .name = "layers.1.weight", .slot = "exp_avg"});
  shard(ranks_, "layers.1.weight", /*is_declared=*/true);
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(report().unchecked, testing::IsEmpty());
  std::erase_if(ranks_[1].entries, [](const Entry& entry) { return entry.kind == "optimizer_state"; });
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_EQ(why_unchecked("a part of layers.1.weight.exp_avg"), "no rank holds it");
}

TEST_F(State, ALateLastUpdateIsListedOnlyForWeightsThatTrain) {
  std::erase_if(reference_.entries, [](const Entry& entry) {
    return entry.name == "layers.0.weight" && (entry.kind == "gradient" || entry.kind == "updated");
  });
  split();
  std::ranges::for_each(ranks_, [](RankSpec& rank) { rank.facts[facts::kLateUpdate] = ""; });
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(why_unchecked("the last update of layers.1.weight"), HasSubstr("the recording ends"));
  EXPECT_EQ(why_unchecked("the last update of layers.0.weight"), "");
}

TEST_F(State, AnotherLearningRateIsNamedBeforeItShowsInTheWeights) {
  reference_.learning_rates = {0.1};
  split(3);
  ranks_[2].learning_rates = {0.2};
  EXPECT_EQ(outcome(), "step 0 state the learning rate replicas 2");
}

TEST_F(State, AnAverageIsComparedOnTheRanksThatUpdateIt) {
  add_state({.kind = "kept", .name = "weight", .model = -1, .slot = "Net made at train.py:7"});
  ranks_[1].entries.pop_back();
  EXPECT_EQ(outcome(), "rounding");
  add_error(0.01)(ranks_[0].at("kept", 1, "weight"));
  EXPECT_EQ(outcome(), "step 0 state weight values 0");
  EXPECT_EQ(report().findings[0].model, "Net made at train.py:7");
}

TEST_F(State, ABufferThatDiffersIsAFaultOnlyIfTrainingReadsIt) {
  add_state({.kind = "buffer", .name = "centre"});
  add_error(0.5)(ranks_[0].at("buffer", 1, "centre"));
  add_error(0.2)(ranks_[1].at("buffer", 1, "centre"));
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(judgement_.untested_buffers, testing::ElementsAre("centre"));
  EXPECT_EQ(outcome({.is_buffer_read = {{"centre", false}}}), "rounding");
  EXPECT_THAT(why_unchecked("centre"), HasSubstr("training does not read it"));
  EXPECT_EQ(outcome({.is_buffer_read = {{"centre", true}}}), "step 0 state centre replicas 0,1");
}

TEST_F(State, RunningStatisticsAndAReorderedQueueRaiseNothing) {
  add_state({.kind = "statistics", .name = "running_mean"});
  add_state({.kind = "buffer", .name = "queue"});
  add_error(1)(ranks_[1].at("statistics", 1, "running_mean"));
  on_all_ranks("buffer", 1, "queue", [](Entry& entry) { std::ranges::reverse(entry.values.data); });
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(why_unchecked("running statistics"), HasSubstr("own"));
  EXPECT_THAT(why_unchecked("queue"), HasSubstr("another order"));
}

TEST_F(State, ASavedWeightMustBeWholeAndRightButAnotherEntryMayDiffer) {
  const Values weight = reference_.at("updated", 1, "layers.0.weight").values;
  reference_.entries.push_back(
      {.kind = "saved", .step = 2, .name = "loss", .values = Values::constant({1}, 1), .slot = "last.pt"});
  reference_.entries.push_back(
      {.kind = "saved", .step = 2, .name = "layers.0.weight", .values = weight, .slot = "last.pt"});
  split();
  ranks_[1].entries.resize(ranks_[1].entries.size() - 2);
  scale_by(3)(ranks_[0].at("saved", 2, "loss"));
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(why_unchecked("loss of last.pt"), HasSubstr("may be a rank's own"));
  ranks_[0].entries.back().values = weight.times(0.5);
  EXPECT_EQ(outcome(), "step 1 save layers.0.weight scale 0");
  ranks_[0].entries.back().values = weight.chunk(0, 0, 2);
  EXPECT_EQ(outcome(), "step 1 save layers.0.weight shape 0");
  ranks_[0].entries.pop_back();
  EXPECT_EQ(outcome(), "step 1 save layers.0.weight missing 0");
}

}  // namespace
}  // namespace rankwise::check::synthetic
