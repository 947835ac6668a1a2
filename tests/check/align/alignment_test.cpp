#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "check/judge/fit.hpp"
#include "check/judge/flat_search.hpp"
#include "check/judge/noise.hpp"
#include "check/judge/renames.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;

std::vector<float> random_values(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

tensor::TensorView view(const std::vector<float>& values, tensor::Shape shape) {
  return {.dtype = tensor::DType::kF32,
          .shape = std::move(shape),
          .data = reinterpret_cast<const std::byte*>(values.data())};
}

std::vector<float> select(const std::vector<float>& matrix, std::int64_t width, const IndexMap& rows,
                          const IndexMap& columns) {
  std::vector<float> part;
  for (const std::int64_t row : rows) {
    for (const std::int64_t column : columns) {
      part.push_back(matrix[(row * width) + column]);
    }
  }
  return part;
}

TEST(Spans, WholeRowsMergeAndColumnsDoNot) {
  EXPECT_THAT(spans_of({2, 4}, {6, 4}, {{3, 4}, {}}), ElementsAre(tensor::Span{0, 12, 8}));
  EXPECT_THAT(spans_of({2, 2}, {2, 4}, {{}, {2, 3}}), ElementsAre(tensor::Span{0, 2, 2}, tensor::Span{2, 6, 2}));
}

TEST(Spans, AreSortedByTheReferenceAndLeaveOutPadding) {
  EXPECT_THAT(spans_of({3, 2}, {2, 2}, {{1, 0, kNowhere}, {}}),
              ElementsAre(tensor::Span{2, 0, 2}, tensor::Span{0, 2, 2}));
}

TEST(Spans, AFlatShardMeetsAColumnShardWhereTheyOverlap) {
  const TensorEvent flat{.shape = {4}, .placement = Placement{.whole = {2, 4}, .held = {{{3, 4}}}, .flat = true}};
  const TensorEvent columns{.shape = {2, 2}, .placement = Placement{.whole = {2, 4}, .held = {{{0, 2}}, {{2, 2}}}}};
  // The flat shard has elements 3 to 6 of the whole, and the column shard 2, 3, 6 and 7.
  EXPECT_THAT(declared_overlap(flat, columns), ElementsAre(tensor::Span{0, 1, 1}, tensor::Span{3, 2, 1}));
}

TEST(Spans, CoverageCountsEachElementOnce) {
  EXPECT_EQ(count_covered({{0, 0, 4}, {0, 2, 4}, {0, 3, 1}, {0, 9, 1}}), 7);
}

TEST(Slices, InterleavedColumnsAreFoundByTheirValues) {
  const auto whole = random_values(60, 1);
  const IndexMap columns{2, 3, 6, 7, 10, 11};
  const auto part = select(whole, 12, index_run(0, 5), columns);
  EXPECT_EQ(match_exactly(hash_slices(view(part, {5, 6}), 1), hash_slices(view(whole, {5, 12}), 1)), columns);
}

TEST(Slices, RepeatedValuesFollowTheLongestRun) {
  EXPECT_THAT(match_exactly({7, 8, 5}, {7, 1, 7, 8, 9}), ElementsAre(2, 3, kNowhere));
}

TEST(Slices, ARoundedRowIsFoundAndAForeignOneIsNot) {
  const auto whole = random_values(320, 2);
  auto part = select(whole, 32, {7, 0}, index_run(0, 32));
  std::ranges::for_each(part, [](float& value) { value *= 1.001F; });
  std::ranges::copy(random_values(32, 3), part.begin() + 32);
  IndexMap map(2, kNowhere);
  match_nearly(view(part, {2, 32}), {view(whole, {10, 32})}, 0, map);
  EXPECT_THAT(map, ElementsAre(7, kNowhere));
}

TEST(Slices, CommonCutsIncludeUnevenInterleavedAndZigzagParts) {
  EXPECT_THAT(common_cuts(3, 10), Contains(IndexMap{7, 8, 9}));
  EXPECT_THAT(common_cuts(4, 8), Contains(IndexMap{1, 3, 5, 7}));
  EXPECT_THAT(common_cuts(4, 8), Contains(IndexMap{0, 1, 6, 7}));
}

TEST(Slices, CommonCutsIncludeAPaddedWholeAndAPaddedLastPart) {
  EXPECT_THAT(common_cuts(4, 3), ElementsAre(IndexMap{0, 1, 2, kNowhere}));
  EXPECT_THAT(common_cuts(3, 10), Contains(IndexMap{9, kNowhere, kNowhere}));
}

TEST(FlatSearch, BlocksOfAConstantAreNotPlaced) {
  const std::vector<float> zeros(16, 0);
  EXPECT_THAT(find_blocks(view(zeros, {8}), view(zeros, {16}), 2), IsEmpty());
}

TEST(FlatSearch, PlacesConstantRunsBesideTheirNeighbours) {
  const std::vector<float> zeros(6, 0);
  const auto weight = random_values(20, 4);
  const auto next = random_values(20, 5);
  std::vector<float> flat(4, 0);
  flat.insert(flat.end(), weight.begin(), weight.end());
  flat.insert(flat.end(), zeros.begin(), zeros.end());
  flat.insert(flat.end(), next.begin(), next.begin() + 3);
  const auto found =
      find_runs(view(flat, {33}), {view(zeros, {6}), view(weight, {4, 5}), view(zeros, {6}), view(next, {20})});
  EXPECT_THAT(found, ElementsAre(ElementsAre(tensor::Span{0, 2, 4}), ElementsAre(tensor::Span{4, 0, 20}),
                                 ElementsAre(tensor::Span{24, 0, 6}), ElementsAre(tensor::Span{30, 0, 3})));
}

TEST(FlatSearch, FindsNothingOfOtherValues) {
  EXPECT_THAT(find_runs(view(random_values(200, 6), {200}), {view(random_values(200, 7), {200})}),
              ElementsAre(IsEmpty()));
}

TEST(Renames, ASiblingFollowsItsRenamedParent) {
  Renames renames;
  renames.learn({1, "0.attn.weight"}, {0, "layers.4.attn.weight"});
  EXPECT_EQ(renames.translate({1, "0.norm.bias"}), (Path{0, "layers.4.norm.bias"}));
  EXPECT_EQ(renames.translate({1, "1.norm.bias"}), std::nullopt);
}

TEST(Fit, CombinesShuffledSamplesWithAFeatureShard) {
  const auto whole = random_values(512, 8);
  const auto part = select(whole, 64, {5, 2, 7}, index_run(32, 32));
  std::vector<KnownCut> known;
  const auto fit =
      fit_activation(view(part, {3, 32}), view(whole, {8, 64}), {.samples = {5, 2, 7}, .expected_samples = 8}, known)
          .value_or(Fit{});
  EXPECT_EQ(fit.alignment, Alignment::kProved);
  EXPECT_THAT(fit.spans, ElementsAre(tensor::Span{32, 160, 32}, tensor::Span{0, 352, 32}, tensor::Span{64, 480, 32}));
}

TEST(Fit, WrongValuesAlignOnlyByACutThatIsKnown) {
  const auto whole = random_values(512, 9);
  const auto wrong = random_values(256, 10);
  std::vector<KnownCut> known;
  const auto grade = [&] { return fit_activation(view(wrong, {8, 32}), view(whole, {8, 64}), {}, known)->alignment; };
  EXPECT_EQ(grade(), Alignment::kGuessed);
  known.push_back({.cut = index_run(32, 32), .whole = 64});
  EXPECT_EQ(grade(), Alignment::kProved);
  known.back().is_declared = true;
  EXPECT_EQ(grade(), Alignment::kDeclared);
}

TEST(Limit, OneWrongRowFailsATensorWhoseNormPasses) {
  const Limit limit{.whole = 10, .row = 1, .along = 10};
  EXPECT_DOUBLE_EQ(limit.ratio(tensor::Distance{.error2 = 25, .row_error2 = 0.01}), 0.5);
  EXPECT_DOUBLE_EQ(limit.ratio(tensor::Distance{.error2 = 25, .row_error2 = 25}), 5);
  EXPECT_GT(limit.ratio(tensor::Distance{.non_finite = 1}), 1);
}

}  // namespace
}  // namespace rankwise::check
