#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

/// Every weight's gradient is wrong, so the gradients of the outputs decide where the fault is.
class Loss : public SyntheticJob {
 protected:
  std::string outcome_of_wrong_gradients() {
    on_all_ranks("gradient", 0, "", add_error(0.3));
    return outcome();
  }

  Values& output_gradient(int rank, const std::string& module = "") {
    return *ranks_[rank].at("output", 0, module).gradient;
  }

  void record_gradients_of_layers() {
    for (const std::string& layer : kLayers) {
      reference_.at("output", 0, layer).gradient =
          layer == kLayers.back() ? reference_.at("output", 0, "").gradient : Values::random({kSamples, kWidth}, 5);
    }
    split();
  }
};

TEST_F(Loss, MeansOverUnequalCountsAreNamedWithTheCounts) {
  // Four of rank 0's twelve samples are ignored, so one process averages over twenty.
  std::fill_n(reference_.at("output", 0, "").gradient->data.begin(), 4 * kWidth, 0);
  split();
  output_gradient(0) = output_gradient(0).times(10.0 / 8);
  output_gradient(1) = output_gradient(1).times(10.0 / 12);
  EXPECT_EQ(outcome_of_wrong_gradients(), "step 0 loss Net weighting 0,1");
  EXPECT_EQ(summary(), "rank 0 averaged over 8 samples and rank 1 over 12");
}

TEST_F(Loss, OneRanksOtherFactorOrValuesBlameItAlone) {
  split(3);
  output_gradient(2) = output_gradient(2).times(2);
  EXPECT_EQ(outcome_of_wrong_gradients(), "step 0 loss Net scale 2");
  split(3);
  output_gradient(1) = output_gradient(1).with_error(1);
  EXPECT_EQ(outcome_of_wrong_gradients(), "step 0 loss Net values 1");
}

TEST_F(Loss, ARightLossIsNotBlamedForWrongGradients) {
  EXPECT_EQ(outcome_of_wrong_gradients(), "step 0 backward layers.3.weight values ");
}

TEST_F(Loss, FactorsThatAreEachNearTheRightOneAreNotBlamed) {
  // Both losses are sums, with factors that are within 1e-3 of one, and not of each other.
  output_gradient(0) = output_gradient(0).times(1.0008 / 2);
  output_gradient(1) = output_gradient(1).times(0.9992 / 2);
  EXPECT_THAT(outcome_of_wrong_gradients(), StartsWith("step 0 backward"));
}

TEST_F(Loss, AFaultBetweenTwoLayersIsPlacedByTheGradientsOfTheirOutputs) {
  record_gradients_of_layers();
  for (const char* layer : {"layers.0", "layers.1"}) {
    output_gradient(1, layer) = output_gradient(1, layer).with_error(1);
    on_all_ranks("gradient", 0, layer, add_error(0.3));
  }
  EXPECT_EQ(outcome(), "step 0 backward layers.1.weight values 1");
  EXPECT_THAT(report().findings[0].details.back().text, HasSubstr("right at the output of layers.2"));
}

}  // namespace
}  // namespace rankwise::check::synthetic
