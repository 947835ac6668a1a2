#include "check/judge/reported_numbers.hpp"

#include "check/synthetic_job.hpp"

namespace rankwise::check::synthetic {
namespace {

/// One process reads 2.5.
class ReportedNumbers : public SyntheticJob {
 protected:
  static NumberEvent read(double value, bool is_reduced = false) {
    return {.source = "train.py:9", .values = {value}, .reduced = is_reduced};
  }

  std::string warning_for(const std::vector<NumberEvent>& of_ranks, const PrintedText& printed = {}) {
    reference_.numbers = {read(2.5)};
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      ranks_[rank].numbers = rank < of_ranks.size() ? std::vector{of_ranks[rank]} : std::vector<NumberEvent>{};
    }
    EXPECT_EQ(outcome(), "rounding");
    const std::vector<report::Finding> warnings = find_wrong_numbers(comparison_, {}, printed);
    return warnings.empty() ? "" : warnings[0].source + ": " + warnings[0].summary;
  }
};

TEST_F(ReportedNumbers, ARanksValueAWeightedMeanASumAndAnOwnStatisticAreRight) {
  for (const auto& [first, second] : {std::pair(2.5, 2.5), {2, 3}, {2.4, 3}, {1, 1.5}, {5, 5}, {2.3, 2.4}}) {
    EXPECT_EQ(warning_for({read(first), read(second)}), "") << first << " and " << second;
  }
}

TEST_F(ReportedNumbers, AnyOtherValueIsQuotedWithItsLine) {
  EXPECT_EQ(warning_for({read(2.6), read(2.6)}), "train.py:9: one process reads 2.5, and the ranks 2.6");
  EXPECT_THAT(warning_for({read(3), read(4)}), HasSubstr("rank 0 3 and rank 1 4"));
}

TEST_F(ReportedNumbers, ARankThatReadsAloneIsJudgedOnlyAfterAReduction) {
  EXPECT_EQ(warning_for({read(3)}), "");
  EXPECT_THAT(warning_for({read(3, true)}), HasSubstr("the rank 3"));
}

TEST_F(ReportedNumbers, ASumOfMeansMustBeDividedBeforeItIsPrinted) {
  EXPECT_EQ(warning_for({read(5), read(5)}, {"loss 2.500", "loss 2.500"}), "");
  EXPECT_THAT(warning_for({read(5), read(5)}, {"loss 2.500", "loss 5.000"}), HasSubstr("summed over them"));
}

TEST_F(ReportedNumbers, AReducedNumberIsJudgedApartFromTheOthersInItsLine) {
  reference_.numbers = {read(2.5), read(50)};
  split();
  ranks_[0].numbers = {read(2.75, true), read(40)};
  ranks_[1].numbers = {read(2.75, true), read(60)};
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_EQ(find_wrong_numbers(comparison_, {}, {}).at(0).summary, "one process reads 2.5, and the ranks 2.75");
}

TEST_F(ReportedNumbers, TheRanksMayReadALinesNumbersInAnotherOrder) {
  reference_.numbers = {read(2.5), read(7.25), read(50)};
  split();
  ranks_[0].numbers = {read(7.25), read(2.5, true), read(40)};
  ranks_[1].numbers = {read(7.25), read(2.5, true), read(60)};
  EXPECT_EQ(outcome(), "rounding");
  EXPECT_TRUE(find_wrong_numbers(comparison_, {}, {}).empty());
}

class RepeatedNumbers : public ReportedNumbers {
 protected:
  static constexpr int kSteps = 5;

  /// In each step one process reads `own` in one line, and the ranks `others`. A repeat differs in the last value.
  size_t count_warnings(const std::vector<double>& own, const std::vector<double>& others,
                        const std::array<double, kSteps>& changes) {
    reset(tensor::DType::kF32, kSteps);
    RankSpec repeat = reference_;
    for (int step = 0; step < kSteps; ++step) {
      NumberEvent number = read(0, true);
      number.iteration = step;
      number.values = others;
      std::ranges::for_each(ranks_, [&](RankSpec& rank) { rank.numbers.push_back(number); });
      number.values = own;
      reference_.numbers.push_back(number);
      number.values.back() *= 1 + changes.at(step);
      repeat.numbers.push_back(number);
    }
    EXPECT_EQ(outcome(), "rounding");
    return find_wrong_numbers(comparison_, {&traces_.add({repeat})}, {}).size();
  }
};

TEST_F(RepeatedNumbers, ATimeThatOneStepRepeatsByChanceIsStillATime) {
  for (const std::array<double, kSteps>& changes : {std::array{0.2, 0.1, 0.3, 1e-5, 0.1}, {1e-5, 0.1, 0.3, 0.2, 0.1}}) {
    EXPECT_EQ(count_warnings({0.068}, {0.69}, changes), 0);
    EXPECT_EQ(count_warnings({2.5, 0.068}, {2.5, 0.69}, changes), 0);
    EXPECT_EQ(count_warnings({2.5, 0.068}, {2.75, 0.69}, changes), 1);
  }
}

TEST_F(RepeatedNumbers, ATimeMayBeNearlySteady) {
  EXPECT_EQ(count_warnings({3.1}, {9.7}, {0.004, 0.002, 0.005, 0.003, 0.002}), 0);
}

TEST_F(RepeatedNumbers, RoundingThatGrowsInLaterStepsMakesNoTime) {
  EXPECT_EQ(count_warnings({2.5}, {2.75}, {1e-7, 1e-6, 1e-5, 0.01, 0.2}), 1);
}

TEST(Misprints, ALearningRateMayFollowTheNumberOfRanks) {
  const auto find_for = [](const std::string& label) {
    return Misprints({label + " 1.56e-05", label + " 3.12e-05"}, {1, 2}).find(ValueRange().widen({0, 2}, 0));
  };
  EXPECT_EQ(find_for("actual lr:") + find_for("Learning rate =") + find_for("'learning_rate':"), "");
  EXPECT_THAT(find_for("error rate:"), HasSubstr("summed over them"));
}

TEST(Misprints, AnAverageOfTheReadValuesCountsButNotAnotherLabelsNumber) {
  const Misprints misprints({"Test: loss 1.1583  time 0.250", "Test: loss 2.3166  rate 0.500"}, {1, 2});
  EXPECT_THAT(misprints.find(ValueRange().widen({1.1, 1.2}, 0)), HasSubstr("prints 1.1583, and the ranks 2.3166"));
  EXPECT_EQ(misprints.find(ValueRange().widen({1.2, 1.3}, 0)), "");
  EXPECT_EQ(misprints.find(ValueRange().widen({0.25}, 0)), "");
}

}  // namespace
}  // namespace rankwise::check::synthetic
