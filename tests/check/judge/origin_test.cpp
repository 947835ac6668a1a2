#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

class Origins : public SyntheticJob {
 protected:
  // A module inside the model that returns the mean of a quantity whose halves are 1 and 3.
  void add_auxiliary_loss(double on_rank_0, double on_rank_1, double weight = 0.1) {
    const auto add = [](RankSpec& spec, double value, double gradient) {
      spec.insert_before(spec.at("output", 0, ""), {.kind = "output",
                                                    .name = "penalty",
                                                    .values = Values::constant({}, value),
                                                    .gradient = Values::constant({}, gradient),
                                                    .is_unused = true});
    };
    add(reference_, 2, 0.1);
    add(ranks_[0], on_rank_0, weight);
    add(ranks_[1], on_rank_1, weight);
  }
};

TEST_F(Origins, AWrongOutputIsTracedToTheFirstActivationThatLeadsToIt) {
  on_outputs_of_rank_1(0, {"layers.1", "layers.2", "layers.3", ""}, add_error(0.5));
  EXPECT_EQ(outcome(), "step 0 forward layers.1 shard 1");
}

TEST_F(Origins, AnOutputThatTheLossDoesNotUseIsWrongHoweverLargeItsError) {
  for (const double factor : {1.1, 2.0, 100.0, -1.0}) {
    split();
    std::ranges::for_each(ranks_, [&](RankSpec& rank) { scale_by(factor)(rank.at("output", 0, "")); });
    EXPECT_EQ(outcome(), "step 0 forward Net scale 0,1");
  }
}

TEST_F(Origins, AnActivationInAnotherFormIsListedAndNotBlamedForALaterFault) {
  on_all_ranks("output", 0, "layers.1", add_error(1));
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_EQ(report().not_compared, 2);
  EXPECT_THAT(why_unchecked("the output of layers.1"), HasSubstr("computed from it is right"));
  on_all_ranks("gradient", 1, "layers.0.bias", scale_by(2));
  EXPECT_EQ(outcome(), "step 1 backward layers.0.bias scale 0,1");
}

TEST_F(Origins, ASlightDifferenceThatVanishesExactlyIsNoFault) {
  on_all_ranks("output", 0, "layers.1", add_error(0.01));
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(report().warnings, testing::IsEmpty());
}

TEST_F(Origins, AnErrorWithNoEffectIsAWarningIfTheOutputIsRightElsewhere) {
  add_error(0.01)(ranks_[1].at("output", 1, "layers.1"));
  EXPECT_EQ(outcome(), "rounding");
  ASSERT_EQ(report().warnings.size(), 1);
  EXPECT_EQ(outcome_of({.findings = report().warnings}), "step 1 forward layers.1 shard 1");
}

TEST_F(Origins, AnErrorIsBlamedWhereItBeganThoughOnlyItsDilutedFormIsNotCleared) {
  add_error(1e-3)(ranks_[1].at("output", 1, "layers.1"));
  add_error(1e-5)(ranks_[1].at("output", 1, "layers.2"));
  on_outputs_of_rank_1(1, {"layers.3", ""}, add_error(3e-7));
  EXPECT_EQ(outcome(), "step 1 forward layers.1 shard 1");
}

TEST_F(Origins, AnOutputWithoutItsBiasIsNoWarningThoughItAgreesWhileThatIsZero) {
  on_all_ranks("output", 1, "layers.1", add_error(0.01));
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(report().warnings, testing::IsEmpty());
}

TEST_F(Origins, ALargeErrorThatOnlyGradientsShowIsBlamedIfTheOutputIsRightElsewhere) {
  reset(tensor::DType::kBF16);
  on_all_ranks("output", 0, "", add_error(0.003));
  on_all_ranks("gradient", 0, "layers.2.weight", add_error(0.5));
  add_error(1)(ranks_[1].at("output", 0, "layers.1"));
  EXPECT_EQ(outcome(), "step 0 forward layers.1 shard 1");
  add_error(1)(ranks_[0].at("output", 0, "layers.1"));
  on_all_ranks("output", 1, "layers.1", add_error(1));
  EXPECT_THAT(outcome(), StartsWith("step 0 backward layers.2.weight"));
}

TEST_F(Origins, AnOutputWithoutSamplesIsComparedOnceAStepShowsThatItDoesNotDependOnThem) {
  const auto add_bias = [](RankSpec& spec) {
    for (const int step : {0, 1}) {
      spec.insert_before(spec.at("output", step, "layers.3"),
                         {.kind = "output", .step = step, .name = "bias", .values = Values::random({7, 7}, step)});
    }
  };
  add_bias(reference_);
  std::ranges::for_each(ranks_, add_bias);
  on_outputs_of_rank_1(0, {"bias", "layers.3", ""}, add_error(0.01));
  EXPECT_EQ(outcome(), "step 0 forward bias replicas 1");
  add_error(0.01)(ranks_[1].at("output", 1, "bias"));
  EXPECT_EQ(outcome(), "step 0 forward layers.3 shard 1");
}

TEST_F(Origins, AFewWrongRowsInBFloat16AreBlamedThoughTheNextLayersDiluteThem) {
  reset(tensor::DType::kBF16);
  on_outputs_of_rank_1(0, {"layers.1", "layers.2", "layers.3", ""}, add_error(0.003));
  std::fill_n(ranks_[1].at("output", 0, "layers.0").values.data.begin(), kWidth, 0);
  EXPECT_EQ(outcome(), "step 0 forward layers.0 shard 1");
  on_all_ranks("gradient", 0, "layers.1.weight", add_error(0.2));
  EXPECT_EQ(outcome({.same_program = false}), "step 0 forward layers.0 shard 1");
}

TEST_F(Origins, PartialSumsAreRightUntilTheyReachTheOutput) {
  ranks_ = {reference_, reference_};
  const auto make_partial = [&](const char* name) {
    for (const int rank : {0, 1}) {
      Values& values = ranks_[rank].at("output", 0, name).values;
      values = values.times(0.5).with_error(rank == 0 ? 1 : -1);
    }
  };
  make_partial("layers.2");
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_EQ(report().not_compared, 0);
  add_error(1)(ranks_[0].at("output", 0, "layers.3"));
  add_error(1)(ranks_[0].at("output", 0, ""));
  EXPECT_EQ(outcome(), "step 0 forward layers.2 unreduced 0,1");
}

TEST_F(Origins, AWrongScalarAuxiliaryLossIsBlamedBeforeTheGradientsThatItChanges) {
  add_auxiliary_loss(3, 5);
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(why_unchecked("the output of penalty"), HasSubstr("own samples"));
  on_all_ranks("gradient", 0, "layers.0", add_error(0.1));
  EXPECT_EQ(outcome(), "step 0 forward penalty scale 0,1");
}

TEST_F(Origins, AnAuxiliaryLossThatTheLossMakesRightIsNotBlamedForAnotherFault) {
  add_auxiliary_loss(3, 9, 0.1 / 3);
  on_all_ranks("gradient", 0, "layers.0.bias", scale_by(2));
  EXPECT_EQ(outcome(), "step 0 backward layers.0.bias scale 0,1");
}

TEST_F(Origins, ASumThatTheRanksAverageIsAWrongAuxiliaryLoss) {
  add_auxiliary_loss(0.5, 1.5);
  on_all_ranks("gradient", 0, "layers.0", add_error(0.1));
  EXPECT_EQ(outcome(), "step 0 forward penalty scale 0,1");
}

TEST_F(Origins, CallsAfterTheLastStepCountWhenTheProgramEndsByItself) {
  add_pass(reference_, 2, false);
  reference_.stopped = false;
  split();
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(report().subject, HasSubstr("2 optimizer steps"));
  ranks_[1].each("output", 2, "", scale_by(2));
  EXPECT_EQ(outcome(), "step 2 forward layers.0 scale 1");
  ranks_[1].each("input", 2, "", scale_by(100));
  EXPECT_EQ(outcome(), "step 2 input Net shard 1");
}

TEST_F(Origins, AnEvaluationOfOtherSamplesIsListedWhereThatMayBeMeant) {
  add_pass(reference_, 2, false);
  reference_.stopped = false;
  split();
  ranks_[1].each("", 2, "", add_error(1));
  ranks_[1].facts["seed"] = "1";
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_THAT(why_unchecked("the output of Net on rank 1"), HasSubstr("same samples"));
}

TEST_F(Origins, AnInputInAnotherFormIsNoFaultIfItChangesNothing) {
  ranks_ = {reference_};
  ranks_[0].at("input", 0, "").values.data[0] += 1;
  EXPECT_EQ(outcome(), "rounding");
  add_error(0.1)(ranks_[0].at("output", 0, ""));
  EXPECT_THAT(outcome(), StartsWith("step 0 input Net"));
}

TEST_F(Origins, AnAuxiliaryLossOfTheWholeBatchIsBlamedThoughTheModelsOutputIsRight) {
  ranks_ = {reference_, reference_};
  add_auxiliary_loss(4, 4);
  on_all_ranks("gradient", 0, "layers.0", add_error(0.1));
  EXPECT_THAT(outcome(), StartsWith("step 0 forward penalty"));
}

TEST_F(Origins, InferenceMayBeStoppedBeforeTheRanksHaveSeenAllSamples) {
  reference_ = one_process(tensor::DType::kF32, 0);
  add_pass(reference_, 0, false);
  add_pass(reference_, 1, false);
  reference_.each("", 1, "", [](Entry& entry) { entry.step = 0; });
  split();
  for (RankSpec& rank : ranks_) {
    rank.entries.resize(rank.entries.size() - kLayers.size() - 2);
  }
  EXPECT_EQ(outcome(), "identical");
}

TEST_F(Origins, ASkippedStepIsBlamedUnlessAFaultCameBeforeIt) {
  reset(tensor::DType::kF32, 3);
  std::erase_if(ranks_[1].entries,
                [](const Entry& e) { return e.step == 1 && (e.kind == "gradient" || e.kind == "updated"); });
  ranks_[1].each("", 2, "", [](Entry& entry) { --entry.step; });
  --ranks_[1].steps;
  EXPECT_EQ(outcome(), "step 1 update layers.0.bias stale 1");
  scale_by(2)(ranks_[1].at("output", 1, ""));
  EXPECT_EQ(outcome(), "step 1 forward Net scale 1");
}

TEST_F(Origins, ARankThatTrainsAModelOfItsOwnFirstIsNotBlamed) {
  RankSpec trial = one_process(tensor::DType::kF32, 1);
  trial.each("", 0, "", add_error(1));
  for (RankSpec* spec : {&reference_, &ranks_[0]}) {
    spec->each("", 0, "", [](Entry& entry) {
      ++entry.step;
      ++entry.model;
    });
    spec->entries.insert(spec->entries.begin(), trial.entries.begin(), trial.entries.end());
    ++spec->steps;
  }
  EXPECT_EQ(outcome(), "inconclusive");
  EXPECT_THAT(report().reason, HasSubstr("rank 0 trains a model that rank 1 does not have"));
}

}  // namespace
}  // namespace rankwise::check::synthetic
