#include "check/rules/changed_tensors.hpp"

#include "check/noise/noise.hpp"
#include "check/synthetic_job.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check::synthetic {
namespace {

class ChangedTensors : public SyntheticJob {
 protected:
  /// The first change of `ranks_` from the correct job.
  std::string change(const check::Run* again = nullptr) {
    const std::optional<FirstChange> found = first_change(usual_, traces_.add(ranks_), again);
    return found ? fmt::format("{} {} {}", found->finding.step.value_or(-1), found->finding.name, found->finding.ranks)
                 : "";
  }

  const check::Run& usual_ = traces_.add(ranks_);
};

TEST_F(ChangedTensors, RoundingIsNoChange) {
  on_all_ranks("output", 0, "", add_error(1e-6));
  EXPECT_EQ(change(), "");
}

TEST_F(ChangedTensors, ARankThatOnlyReceivesTheChangeIsNotNamed) {
  on_outputs_of_rank_1(1, {"layers.2", "layers.3"}, add_error(0.01));
  on_all_ranks("gradient", 1, "", add_error(0.01));
  EXPECT_EQ(change(), "1 layers.2 [1]");
}

TEST_F(ChangedTensors, EveryRankWithTheSameFirstChangeIsNamed) {
  on_all_ranks("output", 0, "layers.1", scale_by(NAN));
  EXPECT_EQ(change(), "0 layers.1 [0, 1]");
}

TEST_F(ChangedTensors, AChangeMustExceedThatOfARepeat) {
  on_all_ranks("output", 0, "layers.1", add_error(0.001));
  const check::Run& again = traces_.add(ranks_);
  EXPECT_EQ(change(&again), "");
  on_all_ranks("output", 0, "layers.1", add_error(0.1));
  EXPECT_EQ(change(&again), "0 layers.1 [0, 1]");
}

TEST_F(ChangedTensors, TrainingChangesOnlyIfGradientsAndWeightsBothDo) {
  for (const char* kind : {"output", "gradient", "updated"}) {
    on_all_ranks(kind, 1, "", add_error(0.01));
    const auto found = first_change(usual_, traces_.add(ranks_), nullptr);
    EXPECT_EQ(found && found->changes_training, kind == std::string("updated")) << kind;
  }
}

TEST_F(ChangedTensors, Tf32CountsAsFloat16) {
  EXPECT_EQ(precision_of(usual_), tensor::DType::kF32);
  ranks_[0].facts[facts::kTf32] = "";
  EXPECT_EQ(precision_of(traces_.add(ranks_)), tensor::DType::kF16);
}

}  // namespace
}  // namespace rankwise::check::synthetic
