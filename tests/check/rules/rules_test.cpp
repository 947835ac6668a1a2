#include "check/rules/rules.hpp"

#include "check/synthetic_job.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check::synthetic {
namespace {

/// Data-parallel ranks whose gradients are the mean of their own.
class Rules : public SyntheticJob {
 protected:
  Rules() { spread(3); }

  void spread(int world) {
    split(world);
    for (int rank = 0; rank < world; ++rank) {
      ranks_[rank].facts[facts::kDataParallel] = "";
      for (const Entry& entry : reference_.entries) {
        if (entry.kind == "gradient") {
          Entry own = entry;
          own.kind = "own_gradient";
          own.values = entry.values.plus(Values::random(entry.values.shape, 7), rank == 0 ? 1 - world : 1);
          ranks_[rank].insert_before(ranks_[rank].at("gradient", entry.step, entry.name), own);
        }
      }
    }
  }

  const check::Run& run_of(const Ranks& ranks) {
    check::Run& run = runs_.emplace_back(traces_.add(ranks));
    for (RankLog& log : run.ranks) {
      for (TensorEvent& event : log.tensors) {
        if (event.role == Role::kOwnGradient) {
          event.call = event.iteration;
          event.slot = std::to_string(tensor::numel_of(event.shape));
        }
      }
    }
    return run;
  }

  std::string broken_rule(const check::Run* alone = nullptr) {
    const check::Run& run = run_of(ranks_);
    results_ = {};
    check_declared_inputs(run, results_);
    check_copies(run, alone, results_);
    check_own_sums(run, alone, results_);
    return outcome_of({.verdict = report::Verdict::kConsistent, .findings = results_.faults});
  }

  std::deque<check::Run> runs_;
  RuleResults results_;
};

TEST_F(Rules, HoldForCorrectRanksWithCopiesOrShards) {
  EXPECT_EQ(broken_rule(), "consistent");
  EXPECT_TRUE(results_.checked > 0 && results_.warnings.empty() && results_.unchecked.empty());
  const Ranks whole = ranks_;
  shard(ranks_, "layers", true);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    ranks_[rank].each("own_gradient", 0, "",
                      [&](Entry& e) { e = whole[rank].entries[&e - ranks_[rank].entries.data()]; });
  }
  EXPECT_EQ(broken_rule(), "consistent");
  ranks_[2].each("gradient", 1, "layers.1.weight", scale_by(2));
  EXPECT_EQ(broken_rule(), "step 1 backward layers.1.weight values 0,1,2");
}

TEST_F(Rules, RanksThatKeepTheirOwnGradientsAreUnreduced) {
  for (RankSpec& rank : ranks_) {
    rank.at("gradient", 1, "layers.2.weight").values = rank.at("own_gradient", 1, "layers.2.weight").values;
  }
  EXPECT_EQ(broken_rule(), "step 1 backward layers.2.weight unreduced 0,1,2");
}

TEST_F(Rules, TheOneCopyThatDiffersIsBlamed) {
  add_error(0.1)(ranks_[0].at("updated", 1, "layers.3.bias"));
  EXPECT_EQ(broken_rule(), "step 1 update layers.3.bias replicas 0");
}

TEST_F(Rules, AGradientThatOneProcessChangesTooIsOnlyListed) {
  on_all_ranks("gradient", 0, "layers.0.weight", add_error(0.5));
  EXPECT_EQ(broken_rule(), "step 0 backward layers.0.weight values 0,1,2");
  const Ranks ranks = ranks_;
  spread(1);
  on_all_ranks("gradient", 0, "layers.0.weight", add_error(0.5));
  const check::Run& alone = run_of(std::exchange(ranks_, ranks));
  EXPECT_EQ(broken_rule(&alone), "consistent");
  EXPECT_EQ(results_.unchecked.at(0).name, "the reduction of layers.0.weight");
}

TEST_F(Rules, AGradientThatNoRankClearsBreaksNoSumAndIsAWarningWhereItWasSeen) {
  for (RankSpec& rank : ranks_) {
    Values& later = rank.at("gradient", 1, "layers.0.bias").values;
    later = later.plus(rank.at("gradient", 0, "layers.0.bias").values);
  }
  EXPECT_EQ(broken_rule(), "consistent");
  check_cleared(run_of(ranks_), results_);
  EXPECT_TRUE(results_.warnings.empty());
  ranks_[2].facts[facts::kUncleared] = "1\nlayers.0.bias";
  check_cleared(run_of(ranks_), results_);
  EXPECT_EQ(outcome_of({.findings = results_.warnings}), "step 1 backward layers.0.bias uncleared 2");
}

TEST_F(Rules, OneGradientThatIsSummedAmongAveragedOnesIsAWarning) {
  on_all_ranks("gradient", 0, "layers.1.bias", scale_by(3));
  EXPECT_EQ(broken_rule(), "consistent");
  EXPECT_THAT(results_.warnings.at(0).summary, HasSubstr("3 times"));
}

TEST_F(Rules, ADeclaredGroupMustShareItsInputs) {
  ranks_ = Ranks(3, reference_);
  std::ranges::for_each(ranks_, [](RankSpec& rank) { rank.facts[facts::kInputGroup] = "0,1,2"; });
  EXPECT_EQ(broken_rule(), "consistent");
  add_error(1)(ranks_[2].at("input", 1, ""));
  EXPECT_EQ(broken_rule(), "step 1 input Net replicas 2");
}

}  // namespace
}  // namespace rankwise::check::synthetic
