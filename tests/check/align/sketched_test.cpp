#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

/// Which of the reference and the ranks are sketched. A trace of version 1 is one that is not.
class Sketched : public SyntheticJob, public testing::WithParamInterface<std::tuple<bool, bool>> {
 protected:
  std::string sketched_outcome(const JudgeOptions& options = {}) {
    reference_.is_sketched = std::get<0>(GetParam());
    std::ranges::for_each(ranks_, [](RankSpec& rank) { rank.is_sketched = std::get<1>(GetParam()); });
    return outcome(options);
  }
};
INSTANTIATE_TEST_SUITE_P(Sides, Sketched,
                         testing::Values(std::tuple(true, true), std::tuple(true, false), std::tuple(false, true)));

TEST_P(Sketched, ACorrectJobPassesWithEverythingCompared) {
  for (const bool is_declared : {true, false}) {
    split();
    shard(ranks_, "layers.1", is_declared);
    EXPECT_EQ(sketched_outcome(), "rounding");
    EXPECT_EQ(report().not_compared, 0);
  }
}

TEST_P(Sketched, AFactorInOneGradientIsNamed) {
  on_all_ranks("gradient", 1, "layers.2.weight", scale_by(1.01));
  EXPECT_EQ(sketched_outcome(), "step 1 backward layers.2.weight scale 0,1");
}

TEST_P(Sketched, OneWrongElementOfAShardNamesItsRank) {
  for (const bool is_declared : {true, false}) {
    split(4);
    shard(ranks_, "layers.1", is_declared);
    ranks_[2].at("gradient", 0, "layers.1.weight").values.data[30] += 0.01;
    EXPECT_EQ(sketched_outcome(), "step 0 backward layers.1.weight shard 2");
  }
}

TEST_P(Sketched, AWrongOutputNamesItsModuleAndRank) {
  on_outputs_of_rank_1(0, {"layers.2", "layers.3", ""}, add_error(1e-3));
  EXPECT_EQ(sketched_outcome(), "step 0 forward layers.2 shard 1");
}

TEST_P(Sketched, ANaNIsNamed) {
  on_all_ranks("gradient", 0, "layers.2.weight", [](Entry& entry) { entry.values.data[9] = NAN; });
  EXPECT_EQ(sketched_outcome(), "step 0 backward layers.2.weight non_finite ");
}

TEST_P(Sketched, ExactSeesOneLastBit) {
  ranks_ = {reference_};
  EXPECT_EQ(sketched_outcome({.exact = true}), "identical");
  double& element = ranks_[0].at("gradient", 1, "layers.2.weight").values.data[9];
  element = std::nextafter(static_cast<float>(element), 9.0F);
  EXPECT_THAT(sketched_outcome({.exact = true}), StartsWith("step 1 backward layers.2.weight"));
}

using SketchesWithoutCommonLines = SyntheticJob;

TEST_F(SketchesWithoutCommonLines, HaveNoDistanceAndAreNoted) {
  reference_.is_sketched = true;
  const check::Run& first = traces_.add({reference_});
  scale_by(2)(reference_.at("gradient", 0, "layers.2.weight"));
  const check::Run& second = traces_.add({reference_});
  const RecordedTensor original{&first, first.rank(0), first.rank(0)->find("0/gradient/0/layers.2.weight")};
  const RecordedTensor doubled = original.find_in(second, 0).value();
  EXPECT_GT(distance_between(doubled, original).value().error2, 0);

  TensorEvent moved = *doubled.event;
  moved.placement = Placement{.whole = {2 * kWidth, 2 * kWidth}, .held = {{{kWidth, kWidth}}, {{kWidth, kWidth}}}};
  const SketchPlan plan = SketchPolicy{.sketches_all = true}.plan(moved.role, moved.shape, moved.placement).value();
  const std::vector<float> ones(kWidth * kWidth, 1);
  const tensor::TensorView view{tensor::DType::kF32, moved.shape, reinterpret_cast<const std::byte*>(ones.data())};
  write_sketch(second.store.file_of(moved.sketch), sketch_of(view, plan.frame, plan.sample_stride), plan.is_float64);
  EXPECT_FALSE(distance_between({&second, nullptr, &moved}, original));
  EXPECT_THAT(second.incomparable, testing::ElementsAre("layers.2.weight"));
}

}  // namespace
}  // namespace rankwise::check::synthetic
