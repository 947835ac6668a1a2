#include "operators/first_difference.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace rankwise::operators {
namespace {

TracedResult result_of(const std::string& name, const std::string& module, std::vector<int> inputs,
                       const std::vector<double>& values) {
  TracedResult result{
      .name = name, .module = module, .source = name + ".py:1", .inputs = std::move(inputs), .unit = 0x1p-24};
  for (const double value : values) {
    ++result.count;
    result.sum += value;
    result.magnitudes += std::abs(value);
    result.squares += value * value;
    result.fourth_powers += std::pow(value, 4);
  }
  return result;
}

/// A module with two branches that meet, on two ranks with half of the samples each.
class FirstDifference : public testing::Test {
 protected:
  static ProcessLog pass_on(const std::vector<double>& x, double left_factor) {
    std::vector<double> left;
    std::vector<double> right;
    std::vector<double> sum;
    sum.reserve(x.size());
    for (const double value : x) {
      sum.push_back(left.emplace_back(left_factor * value) + right.emplace_back(value * value));
    }
    return {.results = {result_of("input", "stem", {}, x), result_of("left", "block", {0}, left),
                        result_of("right", "block", {0}, right), result_of("sum", "block", {1, 2}, sum)}};
  }

  [[nodiscard]] std::string found() const {
    const std::optional<TracedResult> first = first_difference(reference_, ranks_, "block", 1e-4);
    return first ? first->name : "";
  }

  std::vector<ProcessLog> reference_{pass_on({1, 2, 3, 4}, 3)};
  std::vector<ProcessLog> ranks_{pass_on({1, 2}, 3), pass_on({3, 4}, 3)};
};

TEST_F(FirstDifference, IsNoneForShardsAndForCopies) {
  EXPECT_EQ(found(), "");
  ranks_ = {reference_[0], reference_[0], reference_[0]};
  EXPECT_EQ(found(), "");
}

TEST_F(FirstDifference, IsOnTheWrongBranchAlthoughARightOneComesLater) {
  ranks_[1] = pass_on({3, 4}, 3.1);
  EXPECT_EQ(found(), "left");
}

TEST_F(FirstDifference, IsNoneWithoutAReference) { EXPECT_FALSE(first_difference({}, ranks_, "", 1e-4)); }

TEST_F(FirstDifference, IsNotAPartialSum) {
  ranks_ = {pass_on({1, 2, 3, 4}, 1), pass_on({1, 2, 3, 4}, 2)};
  EXPECT_EQ(found(), "sum");
}

TEST_F(FirstDifference, IsNotNamedIfItLiesInAnEarlierModule) {
  ranks_[1] = pass_on({3, 5}, 3);
  EXPECT_EQ(found(), "");
}

TEST_F(FirstDifference, IsNotNamedIfTheRanksTakeAnotherWay) {
  ranks_ = {pass_on({1, 2}, 4), pass_on({3, 4}, 4)};
  for (ProcessLog& log : ranks_) {
    log.results[1].name = "fused";
  }
  EXPECT_EQ(found(), "");
}

}  // namespace
}  // namespace rankwise::operators
