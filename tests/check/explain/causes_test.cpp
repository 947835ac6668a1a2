#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

using Causes = SyntheticJob;

TEST_F(Causes, ASumInPlaceOfAMeanIsAFactorOfN) {
  split(3);
  on_all_ranks("gradient", 0, "", scale_by(3));
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight scale 0,1,2");
  EXPECT_THAT(summary(), HasSubstr("summed over 3 ranks"));
}

TEST_F(Causes, AFactorIsNamedThroughARoundingThatTheNoiseDidNotSee) {
  on_all_ranks("gradient", 0, "", [](Entry& entry) { entry.values = entry.values.times(1.02).with_error(2e-4); });
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight scale 0,1");
}

TEST_F(Causes, AShardTooSmallToExceedTheLimitSharesTheFactor) {
  std::vector<double>& values = reference_.at("gradient", 0, "layers.2.weight").values.data;
  std::for_each(values.begin() + (std::ssize(values) / 2), values.end(), [](double& value) { value /= 1024; });
  split();
  shard(ranks_, "layers", true);
  on_all_ranks("gradient", 0, "layers.2.weight", scale_by(1.0001));
  EXPECT_EQ(outcome(), "step 0 backward layers.2.weight scale 0,1");
}

TEST_F(Causes, GradientsWhoseMeanIsRightAreUnreduced) {
  add_error(1)(ranks_[0].at("gradient", 1, "layers.1.bias"));
  add_error(-1)(ranks_[1].at("gradient", 1, "layers.1.bias"));
  EXPECT_EQ(outcome(), "step 1 backward layers.1.bias unreduced 0,1");
}

TEST_F(Causes, OneWrongCopyOrShardNamesItsRankAlone) {
  for (const auto& [is_sharded, cause] : {std::pair(false, "replicas"), {true, "shard"}}) {
    split(4);
    is_sharded ? shard(ranks_, "layers", true) : void();
    add_error(0.01)(ranks_[2].at("gradient", 0, "layers.1.weight"));
    EXPECT_EQ(outcome(), fmt::format("step 0 backward layers.1.weight {} 2", cause));
  }
}

TEST_F(Causes, AGradientThatWasNotClearedAndAWeightThatWasNotUpdatedAreStale) {
  const Values earlier = reference_.at("gradient", 0, "layers.2.weight").values;
  on_all_ranks("gradient", 1, "layers.2.weight", [&](Entry& entry) { entry.values = entry.values.plus(earlier); });
  EXPECT_EQ(outcome(), "step 1 backward layers.2.weight stale 0,1");
  split();
  on_all_ranks("updated", 1, "layers.2.bias", [&](Entry& e) { e.values = reference_.at("updated", 0, e.name).values; });
  EXPECT_EQ(outcome(), "step 1 update layers.2.bias stale 0,1");
}

TEST_F(Causes, ValuesThatFitBFloat16HaveLostPrecision) {
  on_all_ranks("gradient", 0, "", [](Entry& entry) {
    std::ranges::for_each(entry.values.data,
                          [](double& value) { value = tensor::round_to(tensor::DType::kBF16, value); });
  });
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight precision 0,1");
}

TEST_F(Causes, ExchangedShardsAndReorderedRowsArePermutations) {
  shard(ranks_, "layers", true);
  std::swap(ranks_[0].at("initial", 0, "layers.1.weight").values, ranks_[1].at("initial", 0, "layers.1.weight").values);
  EXPECT_EQ(outcome(), "step 0 init layers.1.weight permutation 0,1");
  split();
  on_all_ranks("gradient", 0, "layers.0.weight",
               [](Entry& e) { e.values = e.values.take(0, index_range(kWidth - 1, kWidth, -1)); });
  EXPECT_EQ(outcome(), "step 0 backward layers.0.weight permutation 0,1");
}

TEST_F(Causes, AnotherWeightDecayIsPointedOut) {
  const Values before = reference_.at("initial", 0, "layers.1.weight").values;
  on_all_ranks("updated", 0, "layers.1.weight", [&](Entry& entry) { entry.values = entry.values.plus(before, -0.01); });
  EXPECT_EQ(outcome(), "step 0 update layers.1.weight values 0,1");
  EXPECT_THAT(summary(), HasSubstr("weight decay"));
}

TEST_F(Causes, ANaNIsPlacedWhereItFirstAppears) {
  on_outputs_of_rank_1(1, {"layers.2", "layers.3", ""}, [](Entry& entry) { entry.values.data[7] = NAN; });
  EXPECT_EQ(outcome(), "step 1 forward layers.2 non_finite 1");
}

TEST_F(Causes, RanksThatReadTheSameSamplesAreNamed) {
  ranks_[1] = ranks_[0];
  on_all_ranks("gradient", 0, "", add_error(0.3));
  EXPECT_EQ(outcome(), "step 0 input Net shard 1");
}

class Patterns : public SyntheticJob {
 protected:
  static constexpr const char* kName = "layers.1.weight";

  // Sets element i of one gradient to fault(right values, i) before the ranks shard it, and returns the summary.
  std::string summary_with(const std::function<double(const std::vector<double>&, std::int64_t)>& fault,
                           const std::string& cause) {
    split();
    on_all_ranks("gradient", 1, kName, [&](Entry& entry) {
      const std::vector<double> right = entry.values.data;
      std::ranges::transform(index_range(0, std::ssize(right)), entry.values.data.begin(),
                             [&](std::int64_t i) { return fault(right, i); });
    });
    shard(ranks_, "layers", true);
    EXPECT_THAT(outcome(), StartsWith(fmt::format("step 1 backward {} {} ", kName, cause)));
    return summary();
  }
  static std::int64_t transposed(std::int64_t i) { return (i % kWidth * kWidth) + (i / kWidth); }
};

TEST_F(Patterns, ATransposeZerosAndAnOffsetAreNamedUnderTheCauseValues) {
  for (const tensor::DType dtype : {tensor::DType::kF32, tensor::DType::kBF16}) {
    reference_ = one_process(dtype);
    EXPECT_THAT(summary_with([](auto& x, auto i) { return x[transposed(i)]; }, "values"),
                StartsWith("the gradient is the reference transposed"));
    EXPECT_THAT(summary_with([](auto&, auto) { return 0; }, "values"),
                testing::ContainsRegex("^the gradient is (all zeros|zero in all)"));
    EXPECT_THAT(summary_with([](auto& x, auto i) { return x[i] + 0.5; }, "values"),
                StartsWith("the gradient is the reference plus 0.5"));
  }
}

TEST_F(Patterns, AreAddedToTheCausesShardPermutationAndReplicas) {
  EXPECT_THAT(summary_with([](auto& x, auto i) { return i < 2 * kWidth ? 0 : x[i]; }, "shard"),
              HasSubstr("the rest is right: the gradient is zero in all 48 wrong elements"));
  EXPECT_THAT(summary_with([](auto& x, auto i) { return x[i / kWidth * kWidth + ((i + 12) % kWidth)]; }, "values"),
              HasSubstr("block 0 of 2 along dimension 1 holds the reference's block 1: the two are swapped"));
  split();
  on_all_ranks("gradient", 1, kName,
               [](Entry& e) { std::ranges::rotate(e.values.data, e.values.data.end() - kWidth); });
  EXPECT_EQ(outcome(), "step 1 backward layers.1.weight permutation 0,1");
  EXPECT_THAT(summary(), HasSubstr("rows in another order: position 0 of 24 along dimension 0 holds the reference's"));
  split();
  scale_by(0)(ranks_[1].at("gradient", 1, kName));
  EXPECT_EQ(outcome(), "step 1 backward layers.1.weight replicas 1");
  EXPECT_THAT(summary(), HasSubstr("the copy on rank 1 is wrong: the gradient is all zeros"));
}

TEST_F(Patterns, AreNotNamedWhereTheyOnlyNearlyHold) {
  const std::string none = "gradient differs from the reference's in no simple pattern";
  EXPECT_EQ(summary_with([](auto& x, auto i) { return x[transposed(i)] + std::sin(i * i); }, "values"), none);
  EXPECT_EQ(summary_with([](auto& x, auto i) { return i % 2 == 0 ? 0 : std::cos(x[i]); }, "values"), none);
  EXPECT_EQ(summary_with([](auto& x, auto i) { return x[i] + 0.5 + (0.3 * std::sin(i * i)); }, "values"), none);
}

class Clipping : public SyntheticJob {
 protected:
  Clipping() {
    RankSpec clipped = reference_;
    clipped.entries.clear();
    for (const Entry& entry : reference_.entries) {
      if (entry.kind == "gradient") {
        clipped.entries.push_back({"unclipped", entry.step, entry.name, entry.values.times(5)});
      }
      clipped.entries.push_back(entry);
    }
    reference_ = std::move(clipped);
    split();
  }
};

TEST_F(Clipping, AHiddenFactorIsFoundInTheUnclippedGradients) {
  EXPECT_EQ(outcome(), "rounding");
  on_all_ranks("unclipped", 0, "", scale_by(128));
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight scale 0,1");
  EXPECT_THAT(summary(), HasSubstr("before clipping is 128.000 times"));
  EXPECT_TRUE(judgement_.is_hidden_by_clipping);
  EXPECT_EQ(outcome({.ignores_unclipped = true}), "rounding");
}

TEST_F(Clipping, AnEarlierWrongLearningRateTakesThePlaceOfAHiddenFactor) {
  reference_.learning_rates = {0.1};
  split(3);
  on_all_ranks("unclipped", 1, "", scale_by(128));
  outcome();
  EXPECT_TRUE(judgement_.is_hidden_by_clipping);
  ranks_[2].learning_rates = {0.2};
  EXPECT_EQ(outcome(), "step 0 state the learning rate replicas 2");
  EXPECT_FALSE(judgement_.is_hidden_by_clipping);
}

TEST_F(Clipping, TheTrueFactorIsGivenWhenOnlyTheRanksClip) {
  reference_ = one_process();
  on_all_ranks("gradient", 0, "", scale_by(1.029));
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight scale 0,1");
  EXPECT_THAT(summary(), HasSubstr("5.000 times"));
  EXPECT_FALSE(judgement_.is_hidden_by_clipping);
}

TEST_F(Clipping, AFaultInTheClippingIsFoundInTheClippedGradients) {
  ranks_[1].each("gradient", 0, "", scale_by(1.1));
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight replicas 1");
}

TEST_F(Causes, GradientsThatOnlyFollowAWrongNormAreSetAside) {
  on_all_ranks("gradient", 0, "", scale_by(0.8));
  on_all_ranks("gradient", 0, "layers.0.bias", add_error(1));
  EXPECT_THAT(outcome(), StartsWith("step 0 backward layers.0.bias"));
}

TEST_F(Causes, ARankIntoWhichAnErrorHasOnlyLeakedIsNoCulprit) {
  shard(ranks_, "layers", true);
  add_error(1)(ranks_[1].at("gradient", 0, "layers.1.weight"));
  add_error(1e-3)(ranks_[0].at("gradient", 0, "layers.1.weight"));
  EXPECT_EQ(outcome(), "step 0 backward layers.1.weight shard 1");
}

TEST_F(Causes, AGradientThatIsNoneIsSaidToBeMissing) {
  ranks_[1].at("gradient", 0, "layers.1.bias").values = {};
  EXPECT_EQ(outcome(), "step 0 backward layers.1.bias values 1");
  EXPECT_THAT(summary(), HasSubstr("it has no gradient"));
}

TEST_F(Causes, GradientsWithNoPatternBehindAWrongOneAreItsConsequence) {
  on_all_ranks("gradient", 0, "layers.3", scale_by(2));
  on_all_ranks("gradient", 0, "layers.0", add_error(0.3));
  EXPECT_EQ(outcome(), "step 0 backward layers.3.weight scale 0,1");
  EXPECT_EQ(report().findings.size(), 1);
}

TEST_F(Causes, ReplicasMustAgreeThoughTheReferenceCannotBeCompared) {
  on_all_ranks("gradient", 0, "", add_error(0.3));
  EXPECT_EQ(outcome({.join_failure = "why"}), "inconclusive");
  scale_by(2)(ranks_[1].at("gradient", 1, "layers.1.bias"));
  EXPECT_EQ(outcome({.join_failure = "why"}), "step 1 backward layers.1.bias replicas 0,1");
}

TEST_F(Causes, AReferenceThatCannotBeComparedClearsNoRank) {
  on_all_ranks("gradient", 0, "", add_error(0.3));
  scale_by(2)(ranks_[1].at("gradient", 0, "layers.3.bias"));
  ranks_[0].at("gradient", 0, "layers.3.bias") = reference_.at("gradient", 0, "layers.3.bias");
  EXPECT_EQ(outcome({.join_failure = "why"}), "step 0 backward layers.3.bias replicas 0,1");
  EXPECT_FALSE(report().findings[0].error);
}

}  // namespace
}  // namespace rankwise::check::synthetic
