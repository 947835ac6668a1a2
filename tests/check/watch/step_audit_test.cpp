#include "check/watch/step_audit.hpp"

#include <gmock/gmock.h>

#include <fstream>

#include "base/error.hpp"
#include "check/synthetic_trace.hpp"

namespace rankwise::check {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// Three ranks under DistributedDataParallel, with one weight.
class WatchedJob : public testing::Test {
 protected:
  static constexpr int kWorld = 3;
  using Change = std::function<void(int rank, StepRecord& record, WatchedTensor& weight)>;

  static GradientSample own_of(int rank, std::int64_t step) {
    const tensor::Values values = tensor::normal(48, static_cast<unsigned>((step * kWorld) + rank));
    return {values.begin(), values.end()};
  }

  static StepRecord record_of(int rank, std::int64_t step) {
    GradientSample mean(48);
    for (int other = 0; other < kWorld; ++other) {
      std::ranges::transform(mean, own_of(other, step), mean.begin(),
                             [](float sum, float own) { return sum + (own / kWorld); });
    }
    const tensor::Checksum checksum{.digest = static_cast<std::uint64_t>(step) + 1};
    return {.optimizer = "sgd",
            .step = step,
            .learning_rates = {0.1},
            .tensors = {{.name = "weight",
                         .shape = {6, 8},
                         .group = "all",
                         .group_size = kWorld,
                         .reduction = Reduction::kSum,
                         .value = checksum,
                         .gradient = checksum,
                         .state = {{"momentum", checksum}},
                         .seen = mean,
                         .reduced = mean,
                         .own = {{.sample = own_of(rank, step)}}}}};
  }

  /// Logs ten steps, and gives the faults. `change` is called for every rank's record.
  std::vector<std::string> faults(const Change& change) {
    const process::ScratchFolder folder;
    for (int rank = 0; rank < kWorld; ++rank) {
      StepLog log(folder.path, rank, kWorld);
      for (int step = 0; step < 10; ++step) {
        StepRecord record = record_of(rank, step);
        change(rank, record, record.tensors[0]);
        log.append(record);
      }
    }
    audit_ = {};
    audit_.conclude({folder.path}, false);
    return outcomes(audit_.results().faults);
  }

  static std::vector<std::string> outcomes(const std::vector<report::Finding>& findings) {
    std::vector<std::string> texts;
    std::ranges::transform(findings, std::back_inserter(texts), [](const report::Finding& finding) {
      return synthetic::outcome_of({.findings = {finding}});
    });
    return texts;
  }

  StepAudit audit_;
};

TEST_F(WatchedJob, ACorrectJobHasEveryStepJudged) {
  EXPECT_THAT(faults([](auto&&...) {}), IsEmpty());
  EXPECT_EQ(audit_.steps(), 10);
  EXPECT_THAT(audit_.results().warnings, IsEmpty());
}

TEST_F(WatchedJob, AWeightThatDiffersIsBlamedOnWhatDifferedInTheStepBefore) {
  const auto after = [&](const Change& cause) {
    return faults([&](int rank, StepRecord& record, WatchedTensor& weight) {
      if (rank == 1 && record.step == 4) {
        cause(rank, record, weight);
      }
      weight.value.digest += rank == 1 && record.step > 4 ? 1000 : 0;
    });
  };
  EXPECT_THAT(after([](auto&&...) {}), ElementsAre("step 5 update weight replicas 1"));
  EXPECT_THAT(after([](int, StepRecord& record, auto&) { record.learning_rates = {0.2}; }),
              ElementsAre("step 4 state the learning rate replicas 1"));
  EXPECT_THAT(after([](int, auto&, WatchedTensor& weight) { ++weight.state[0].checksum.digest; }),
              ElementsAre("step 4 state weight.momentum replicas 1"));
  EXPECT_THAT(after([](int, auto&, WatchedTensor& weight) { weight.gradient->digest = 0, weight.seen[0] = 9; }),
              ElementsAre("step 4 backward weight replicas 1"));
}

TEST_F(WatchedJob, WithNoWrapperCopiesThatPartAreAFaultOnlyWhileOtherGradientsAreShared) {
  const auto parting = [&](size_t count) {
    return faults([&](int rank, StepRecord& record, WatchedTensor& weight) {
      weight.group.clear();
      weight.reduction = Reduction::kUnknown;
      record.tensors.resize(2, WatchedTensor(weight));
      record.tensors[1].name = "other";
      for (WatchedTensor& each : std::span(record.tensors).first(rank == 2 && record.step >= 4 ? count : 0)) {
        each.gradient->digest = 0;
        each.seen[0] = 9;
        each.value.digest += record.step > 4 ? 1000 : 0;
      }
    });
  };
  EXPECT_THAT(parting(1), ElementsAre("step 4 backward weight replicas 2"));
  EXPECT_THAT(parting(2), IsEmpty());
  EXPECT_THAT(audit_.results().warnings, testing::Not(IsEmpty()));
}

TEST_F(WatchedJob, AGradientThatLacksOneRanksOwnIsAFault) {
  EXPECT_THAT(faults([](int, StepRecord& record, WatchedTensor& weight) {
                weight.seen = weight.reduced = record.step == 7 ? own_of(0, 7) : weight.seen;
              }),
              ElementsAre("step 7 backward weight values 0,1,2"));
}

TEST_F(WatchedJob, TheProgramMayChangeAGradientThatWasReducedRightly) {
  EXPECT_THAT(faults([](int, auto&, WatchedTensor& weight) { std::ranges::reverse(weight.seen); }), IsEmpty());
}

TEST_F(WatchedJob, ANaNIsAFaultOnlyIfItReachesTheWeights) {
  const auto with_nan = [&](bool is_skipped) {
    return faults([&](int rank, StepRecord& record, WatchedTensor& weight) {
      if (record.step == 3) {
        weight.gradient->worst = tensor::Finiteness::kNaN;
        record.first_nan = rank == 2 ? "attention" : "head";
        record.first_nan_call = rank == 2 ? 4 : 9;
      }
      weight.value.worst = record.step > 3 && !is_skipped ? tensor::Finiteness::kNaN : tensor::Finiteness::kFinite;
    });
  };
  EXPECT_THAT(with_nan(false), ElementsAre("step 3 forward attention non_finite 2"));
  EXPECT_THAT(with_nan(true), IsEmpty());
  EXPECT_THAT(outcomes(audit_.results().warnings), ElementsAre("step 3 forward attention non_finite 2"));
}

TEST_F(WatchedJob, ADamagedLogIsAnError) {
  const process::ScratchFolder folder;
  StepLog(folder.path, 0, kWorld).append(record_of(0, 0));
  for (const auto& file : std::filesystem::directory_iterator(folder.path)) {
    std::fstream(file.path(), std::ios::in | std::ios::out).seekp(4) << std::string(16, '\xC1');
  }
  EXPECT_THROW(audit_.conclude({folder.path}, false), base::Error);
}

TEST_F(WatchedJob, AFullHistoryKeepsEvenlySpacedSteps) {
  const process::ScratchFolder folder;
  std::ofstream(folder.path / "history").close();
  HistoryWriter writer(folder.path / "history", 4096);
  for (int step = 0; step < 2000; ++step) {
    writer.append(record_of(0, step));
  }
  EXPECT_LE(file_size(folder.path / "history"), 4200);
  const std::vector<HistoryStep> steps = read_history(folder.path / "history").steps;
  ASSERT_GT(steps.size(), 20);
  for (size_t i = 0; i < steps.size(); ++i) {
    EXPECT_EQ(steps[i].step, i * steps[1].step);
  }
  EXPECT_GE(steps.back().step + steps[1].step, 2000);
}

}  // namespace
}  // namespace rankwise::check
