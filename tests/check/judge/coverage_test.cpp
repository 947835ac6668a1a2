#include "check/judge/coverage.hpp"

#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

class Coverage : public SyntheticJob {
 protected:
  // In bfloat16, `count` elements of one weight move by one unit in the second step, and none in the first.
  void warm_up(int count) {
    reference_ = one_process(tensor::DType::kBF16);
    reference_.each("", 0, "layers.0.weight", [](Entry& entry) {
      entry.values = entry.kind == "gradient" ? entry.values : Values::constant(entry.values.shape, 1);
    });
    std::fill_n(reference_.at("updated", 1, "layers.0.weight").values.data.begin(), count, 1 + 0x1p-7);
    split();
  }
  void miss_update(int rank) {
    ranks_[rank].at("updated", 1, "layers.0.weight").values = Values::constant({kWidth, kWidth}, 1);
  }
};

TEST_F(Coverage, GradientsThatAreAllZeroAreNoPass) {
  reference_.each("gradient", 0, "", scale_by(0));
  split();
  EXPECT_EQ(outcome(), "inconclusive");
  EXPECT_THAT(report().reason, HasSubstr("every gradient is zero"));
}

TEST_F(Coverage, AGradientIsListedUntilItHasBeenOtherThanZero) {
  reference_ = one_process(tensor::DType::kF32, 4);
  for (int step = 0; step < 3; ++step) {
    scale_by(0)(reference_.at("gradient", step, "layers.1.bias"));
  }
  const check::Run& run = traces_.add({reference_});
  EXPECT_THAT(training_coverage(run, 3).missing,
              testing::ElementsAre(testing::Field(&report::Unchecked::name, "layers.1.bias")));
  EXPECT_TRUE(training_coverage(run, 4).missing.empty());
  EXPECT_EQ(training_coverage(run, 4).steps, 4);
}

TEST_F(Coverage, AnOptimizerIsListedUntilItHasStepped) {
  check::Run run = traces_.add({reference_});
  run.ranks[0].unstepped[0] = {"optimizer 1 (Adam)"};
  EXPECT_THAT(training_coverage(run, 2).missing,
              testing::ElementsAre(report::Unchecked{"optimizer 1 (Adam)", "it never stepped"}));
  run.ranks[0].unstepped[6] = {};
  EXPECT_TRUE(training_coverage(run, 7).missing.empty());
  EXPECT_EQ(training_coverage(run, 7).steps, 8);
}

TEST_F(Coverage, ACopyThatMissesATinyUpdateIsFound) {
  warm_up(1);
  EXPECT_EQ(outcome(), "rounding");
  miss_update(1);
  EXPECT_EQ(outcome(), "step 1 update layers.0.weight replicas 1");
}

TEST_F(Coverage, RanksThatAllMissAnUpdateAreFoundOnceRoundingCannotHaveWithheldIt) {
  for (const auto& [count, expected] : {std::pair(2, "rounding"), {40, "step 1 update layers.0.weight stale 0,1"}}) {
    warm_up(count);
    miss_update(0);
    miss_update(1);
    EXPECT_EQ(outcome(), expected);
  }
}

TEST_F(Coverage, AStepThatTheRanksNeverTakeShowsInTheUpdate) {
  for (RankSpec& rank : ranks_) {
    std::erase_if(rank.entries, [](const Entry& e) { return e.name == "layers.2.bias" && e.kind != "initial"; });
  }
  EXPECT_EQ(outcome(), "step 0 update layers.2.bias stale 0,1");
}

}  // namespace
}  // namespace rankwise::check::synthetic
