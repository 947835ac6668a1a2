#include <gmock/gmock.h>

#include "check/replay/joined_tensor.hpp"
#include "check/replay/plan.hpp"
#include "tensor/tensors.hpp"

namespace rankwise::check {
namespace {

using testing::ElementsAre;

tensor::Tensor tokens(const tensor::Shape& shape, const std::vector<double>& values) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(tensor::encode(tensor::DType::kF32, values));
  return {{tensor::DType::kF32, shape, bytes->data()}, bytes};
}

std::vector<double> values_of(const tensor::TensorView& view) {
  std::vector<double> values(view.numel());
  for (std::int64_t i = 0; i < view.numel(); ++i) {
    values[i] = view.at(i);
  }
  return values;
}

TEST(LocateSamples, FindsRowsThatArePaddedFurtherAtEitherEnd) {
  const auto right = locate_samples(tokens({2, 2}, {5, 6, 4, 0}), tokens({3, 3}, {1, 2, 3, 4, 0, 0, 5, 6, 0}));
  ASSERT_TRUE(right);
  EXPECT_THAT(right->samples, ElementsAre(2, 1));
  EXPECT_EQ(right->padding, (Padding{.sizes = {{2, 3}}, .is_left = false}));
  const auto left = locate_samples(tokens({2, 2}, {5, 6, 0, 4}), tokens({3, 3}, {1, 2, 3, 0, 0, 4, 0, 5, 6}));
  ASSERT_TRUE(left);
  EXPECT_THAT(left->samples, ElementsAre(2, 1));
  EXPECT_TRUE(left->padding.is_left);
}

TEST(LocateSamples, TakesTheDimensionThatLeavesOnlyPadding) {
  // Two samples of two tokens, with time first, at the start of four samples.
  const auto found = locate_samples(tokens({2, 2}, {1, 2, 5, 6}), tokens({3, 4}, {1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 9, 0}));
  ASSERT_TRUE(found);
  EXPECT_EQ(found->dim, 1);
}

TEST(LocateSamples, APartOfEachSequenceIsNoPaddedBatch) {
  EXPECT_FALSE(locate_samples(tokens({2, 2}, {1, 2, 4, 5}), tokens({3, 3}, {1, 2, 3, 4, 5, 6, 7, 8, 9})));
}

TEST(Overlay, KeepsThePaddingOfTheBaseAndTheValuesOfTheParts) {
  const auto joined =
      overlay(tokens({2, 3}, {0, 9, 2, 3, 4, 9}), {tokens({1, 2}, {1, 2}), tokens({1, 3}, {9, 4, 5})}, true);
  ASSERT_TRUE(joined);
  EXPECT_THAT(values_of(joined->values), ElementsAre(0, 1, 2, 9, 4, 5));
  EXPECT_EQ(joined->changed, 3);
  EXPECT_FALSE(overlay(tokens({1, 3}, {1, 2, 3}), {tokens({2, 3}, {1, 2, 3, 4, 5, 6})}, false));
}

TEST(ShareOf, DealsTheRanksDataToTheReferencesPassesAndRanks) {
  const std::vector<int> items{0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_EQ(share_of(items, {.turns = 1, .groups = {0}}, 5, 0), items);
  EXPECT_THAT(share_of(items, {.turns = 2, .groups = {0, 0, 1, 1}}, 3, 1), ElementsAre(4, 5));
  EXPECT_THAT(share_of(items, {.turns = 2, .groups = {0, 0, 1, 1}}, 2, 2), ElementsAre(2, 3));
  EXPECT_TRUE(share_of(items, {.turns = 3, .groups = {0}}, 0, 0).empty());
}

}  // namespace
}  // namespace rankwise::check
