#include "check/align/tuning.hpp"
#include "check/rules/rules.hpp"
#include "check/synthetic_job.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check::synthetic {
namespace {

class Recomputation : public SyntheticJob {
 protected:
  /// `error` is in units of the limit.
  void recompute(int rank, const std::string& name, double error) {
    Entry again = ranks_[rank].at("output", 0, name);
    again.kind = "recomputed";
    again.values = again.values.times(1 + (error * tuning::recomputation_limit(tensor::DType::kF32)));
    ranks_[rank].insert_before(ranks_[rank].at("gradient", 0, name + ".weight"), again);
    ranks_[rank].facts[facts::kRecomputes] = "";
  }

  std::vector<report::Finding> faults() {
    RuleResults results;
    check_recomputation(traces_.add(ranks_), results);
    return results.faults;
  }
};

TEST_F(Recomputation, ARankJustUnderTheLimitSharesAFaultButNamesNoTensor) {
  recompute(0, "layers.0", 0.5);
  EXPECT_TRUE(faults().empty());
  recompute(1, "layers.1", 2);
  const report::Finding fault = faults().at(0);
  EXPECT_EQ(fault.name, "layers.1");
  EXPECT_THAT(fault.ranks, testing::ElementsAre(0, 1));
}

}  // namespace
}  // namespace rankwise::check::synthetic
