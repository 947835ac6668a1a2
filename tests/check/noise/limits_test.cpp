#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

using Limits = SyntheticJob;

TEST(Limit, OneWrongRowFailsATensorWhoseNormPasses) {
  const Limit limit{.whole = 10, .row = 1, .along = 10};
  EXPECT_DOUBLE_EQ(limit.ratio(tensor::Distance{.error2 = 25, .row_error2 = 0.01}), 0.5);
  EXPECT_DOUBLE_EQ(limit.ratio(tensor::Distance{.error2 = 25, .row_error2 = 25}), 5);
  EXPECT_GT(limit.ratio(tensor::Distance{.non_finite = 1}), 1);
}

TEST_F(Limits, RoundingPassesOnAnyNumberOfRanksAndEqualBitsAreIdentical) {
  for (const int world : {2, 3, 4}) {
    split(world);
    EXPECT_EQ(outcome(), "rounding");
    EXPECT_EQ(report().compared, 8 + (2 * (6 + 8 + 8)));
    EXPECT_TRUE(report().unchecked.empty());
  }
  ranks_ = {reference_};
  EXPECT_EQ(outcome(), "identical");
}

TEST_F(Limits, AnErrorJustAboveTheSensitivityIsFoundInEveryGradientAndOutput) {
  for (const tensor::DType dtype : {tensor::DType::kF32, tensor::DType::kBF16}) {
    reset(dtype);
    ASSERT_EQ(outcome(), "rounding");
    const double size = 1.3 * *report().sensitivity;
    for (const char* name : {"layers.0.bias", "layers.3.weight"}) {
      split();
      on_all_ranks("gradient", 1, name, add_error(size));
      EXPECT_THAT(outcome(), StartsWith(fmt::format("step 1 backward {}", name)));
    }
    split();
    on_all_ranks("output", 1, "layers.1", add_error(size));
    on_all_ranks("output", 1, "layers.2", add_error(size / 10));
    on_all_ranks("output", 1, "layers.3", add_error(size / 10));
    std::ranges::for_each(ranks_, [&](RankSpec& rank) { add_error(size / 10)(rank.at("output", 1, "")); });
    EXPECT_THAT(outcome(), StartsWith("step 1 forward layers.1"));
  }
}

TEST_F(Limits, AnErrorWellBelowTheSensitivityPasses) {
  ASSERT_EQ(outcome(), "rounding");
  on_all_ranks("gradient", 0, "", add_error(*report().sensitivity / 4));
  EXPECT_EQ(outcome(), "rounding");
}

TEST_F(Limits, AnOutputMayInheritTheRoundingOfItsData) {
  on_outputs_of_rank_1(0, {"layers.0", "layers.1", "layers.2", "layers.3", ""}, add_error(5e-6));
  EXPECT_THAT(outcome(), StartsWith("step 0 forward layers.0"));
  add_error(5e-7)(ranks_[1].at("input", 0, ""));
  EXPECT_EQ(outcome(), "rounding");
  on_outputs_of_rank_1(0, {"layers.0", "layers.1", "layers.2", "layers.3", ""}, add_error(1e-4));
  EXPECT_THAT(outcome(), StartsWith("step 0 forward layers.0"));
}

TEST_F(Limits, ASmallFactorIsFoundBelowTheLimitOnTheWhole) {
  on_all_ranks("gradient", 0, "layers.2.weight", scale_by(1 + 1.2e-6));
  EXPECT_THAT(outcome(), StartsWith("step 0 backward layers.2.weight"));
  EXPECT_LT(*report().findings[0].error, report().sensitivity);
}

TEST_F(Limits, OneWrongRowIsFoundInBFloat16) {
  reset(tensor::DType::kBF16);
  on_all_ranks("gradient", 0, "layers.2.weight", [](Entry& entry) {
    std::for_each_n(entry.values.data.begin(), kWidth, [](double& value) { value *= 1.06; });
  });
  EXPECT_THAT(outcome(), StartsWith("step 0 backward layers.2.weight"));
}

TEST_F(Limits, AGradientThatIsMostlyNoiseIsListedAndDoesNotSetTheSensitivity) {
  ASSERT_EQ(outcome(), "rounding");
  const double sensitivity = *report().sensitivity;
  noisier_["layers.1.bias"] = 1e6;
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_EQ(report().sensitivity, sensitivity);
  EXPECT_THAT(why_unchecked("layers.1.bias"), HasSubstr("rounding"));
}

TEST_F(Limits, NoiseThatCouldHideHalfOfEveryGradientIsNoPass) {
  reference_.each("gradient", 0, "", [&](Entry& entry) { noisier_[entry.name] = 1e6; });
  EXPECT_EQ(outcome(), "inconclusive");
}

TEST_F(Limits, WithoutNoiseAFixedToleranceHolds) {
  on_all_ranks("gradient", 1, "layers.0.bias", add_error(3e-5));
  EXPECT_EQ(outcome({}, false), "close");
  on_all_ranks("gradient", 1, "layers.0.bias", add_error(3e-4));
  EXPECT_THAT(outcome({}, false), StartsWith("step 1 backward layers.0.bias"));
}

TEST_F(Limits, ExactRefusesOneDifferingBitInAnInnerActivation) {
  ranks_ = {reference_};
  ranks_[0].at("output", 1, "layers.1").values.data[5] *= 1 + 2e-7;
  EXPECT_THAT(outcome({.exact = true}), StartsWith("step 1 forward layers.1"));
  EXPECT_EQ(outcome(), "rounding");
}

TEST_F(Limits, AdamsStepMayGoEitherWayOnlyWhereTheGradientIsNearZeroAndNotByManySteps) {
  constexpr const char* kWrong = "step 1 update layers.0.weight";
  for (const auto& [gradient, error, expected] :
       {std::tuple(1e-9, 0.1, "rounding"), {1.0, 0.1, kWrong}, {1e-9, 100.0, kWrong}}) {
    reference_.at("gradient", 1, "layers.0.weight").values.data[0] = gradient;
    split();
    on_all_ranks("gradient", 1, "layers.0.weight", [](Entry& entry) { entry.values.data[0] -= 2e-9; });
    on_all_ranks("updated", 1, "layers.0.weight", [&](Entry& entry) { entry.values.data[0] += error; });
    EXPECT_THAT(outcome(), StartsWith(expected));
  }
}

TEST_F(Limits, AModelBuiltFromTrainedWeightsIsJudgedAtItsOwnStepAndInheritsTheirError) {
  reference_.at("gradient", 0, "layers.0.weight").values.data[0] = 1e-9;
  reference_.insert_before(reference_.at("input", 1, ""),
                           {"initial", 1, "layers.0.weight", reference_.at("updated", 0, "layers.0.weight").values, 1});
  split();
  std::ranges::for_each(ranks_, [](RankSpec& r) { r.at("gradient", 0, "layers.0.weight").values.data[0] = -1e-9; });
  on_all_ranks("updated", 0, "layers.0.weight", [](Entry& entry) { entry.values.data[0] += 0.01; });
  on_all_ranks("initial", 1, "", [](Entry& entry) { entry.values.data[0] += 0.01; });
  EXPECT_EQ(outcome(), "rounding");
  on_all_ranks("initial", 1, "", scale_by(2));
  EXPECT_EQ(outcome(), "step 1 init layers.0.weight scale 0,1");
}

TEST_F(Limits, AFactorPassesIfAFewRoundingsOrTheTensorsNoiseCanMakeIt) {
  noisier_["layers.2.weight"] = 100;
  on_all_ranks("gradient", 0, "layers.2.weight", scale_by(1 + (200 * tensor::unit_roundoff(tensor::DType::kF32))));
  EXPECT_EQ(outcome(), "rounding");
  reset(tensor::DType::kBF16);
  on_all_ranks("gradient", 0, "layers.1.weight", scale_by(1 + (1.5 * tensor::unit_roundoff(tensor::DType::kBF16))));
  EXPECT_EQ(outcome(), "rounding");
}

TEST_F(Limits, WithoutNoiseAGradientThatIsZeroInTheoryMayHaveAnySignAndSoMayItsUpdate) {
  scale_by(1e-8)(reference_.at("gradient", 1, "layers.0.bias"));
  split();
  on_all_ranks("gradient", 1, "layers.0.bias", scale_by(-1));
  on_all_ranks("updated", 1, "layers.0.bias", add_error(0.2));
  EXPECT_EQ(outcome({}, false), "close");
}

}  // namespace
}  // namespace rankwise::check::synthetic
