#include <gmock/gmock.h>

#include "check/align/activation_map.hpp"
#include "check/align/flat_search.hpp"
#include "check/synthetic_trace.hpp"

namespace rankwise::check {
namespace {

using synthetic::Values;
using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;

tensor::TensorView view(const Values& values) {
  return {tensor::DType::kF64, values.shape, reinterpret_cast<const std::byte*>(values.data.data())};
}

TEST(Spans, WholeRowsMergeAndColumnsDoNot) {
  EXPECT_THAT(spans_of({2, 4}, {6, 4}, {{3, 4}, {}}), ElementsAre(tensor::Span{0, 12, 8}));
  EXPECT_THAT(spans_of({2, 2}, {2, 4}, {{}, {2, 3}}), ElementsAre(tensor::Span{0, 2, 2}, tensor::Span{2, 6, 2}));
}

TEST(Spans, AreSortedByTheReferenceAndLeaveOutPadding) {
  EXPECT_THAT(spans_of({3, 2}, {2, 2}, {{1, 0, kUnmapped}, {}}),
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
  const auto whole = Values::random({5, 12}, 1);
  const IndexMap columns{2, 3, 6, 7, 10, 11};
  const auto part = whole.take(1, columns);
  EXPECT_EQ(match_exactly(hash_slices(view(part), 1), hash_slices(view(whole), 1)), columns);
}

TEST(Slices, RepeatedValuesFollowTheLongestRun) {
  EXPECT_THAT(match_exactly({7, 8, 5}, {7, 1, 7, 8, 9}), ElementsAre(2, 3, kUnmapped));
}

TEST(Slices, ARoundedRowIsFoundAndAnUnrelatedOneIsNot) {
  const auto whole = Values::random({10, 32}, 2);
  auto part = whole.take(0, {7, 0}).times(1.001);
  std::ranges::copy(Values::random({32}, 3).data, part.data.begin() + 32);
  IndexMap map(2, kUnmapped);
  match_nearly(view(part), {view(whole)}, 0, map);
  EXPECT_THAT(map, ElementsAre(7, kUnmapped));
}

TEST(Slices, CommonSplitsIncludeUnevenInterleavedAndZigzagParts) {
  EXPECT_THAT(common_splits(3, 10), Contains(IndexMap{7, 8, 9}));
  EXPECT_THAT(common_splits(4, 8), Contains(IndexMap{1, 3, 5, 7}));
  EXPECT_THAT(common_splits(4, 8), Contains(IndexMap{0, 1, 6, 7}));
}

TEST(Slices, CommonSplitsIncludeAPaddedWholeAndAPaddedLastPart) {
  EXPECT_THAT(common_splits(4, 3), ElementsAre(IndexMap{0, 1, 2, kUnmapped}));
  EXPECT_THAT(common_splits(3, 10), Contains(IndexMap{9, kUnmapped, kUnmapped}));
}

TEST(FlatSearch, BlocksOfAConstantAreNotPlaced) {
  EXPECT_THAT(find_blocks(view(Values::constant({8}, 0)), view(Values::constant({16}, 0)), 2), IsEmpty());
}

TEST(FlatSearch, PlacesConstantRunsBesideTheirNeighbours) {
  const auto zeros = Values::constant({6}, 0);
  const auto weight = Values::random({4, 5}, 4);
  const auto next = Values::random({20}, 5);
  auto flat = Values::constant({33}, 0);
  std::ranges::copy(weight.data, flat.data.begin() + 4);
  std::copy_n(next.data.begin(), 3, flat.data.begin() + 30);
  const auto found = find_runs(view(flat), {view(zeros), view(weight), view(zeros), view(next)});
  EXPECT_THAT(found, ElementsAre(ElementsAre(tensor::Span{0, 2, 4}), ElementsAre(tensor::Span{4, 0, 20}),
                                 ElementsAre(tensor::Span{24, 0, 6}), ElementsAre(tensor::Span{30, 0, 3})));
}

TEST(FlatSearch, FindsNothingOfOtherValues) {
  EXPECT_THAT(find_runs(view(Values::random({200}, 6)), {view(Values::random({200}, 7))}), ElementsAre(IsEmpty()));
}

TEST(NameMap, ASiblingFollowsItsRenamedParent) {
  NameMap name_map;
  name_map.learn({1, "0.attn.weight"}, {0, "layers.4.attn.weight"});
  EXPECT_EQ(name_map.translate({1, "0.norm.bias"}), (ModulePath{0, "layers.4.norm.bias"}));
  EXPECT_EQ(name_map.translate({1, "1.norm.bias"}), std::nullopt);
}

TEST(ActivationMap, CombinesShuffledSamplesWithAFeatureShard) {
  const auto whole = Values::random({8, 64}, 8);
  const auto part = whole.take(0, {5, 2, 7}).chunk(1, 1, 2);
  std::vector<KnownSplit> known;
  const auto map = align_activation(view(part), view(whole), {.samples = {5, 2, 7}, .reference_samples = 8}, known)
                       .value_or(ActivationMap{});
  EXPECT_EQ(map.alignment, Alignment::kProved);
  EXPECT_THAT(map.spans, ElementsAre(tensor::Span{32, 160, 32}, tensor::Span{0, 352, 32}, tensor::Span{64, 480, 32}));
}

TEST(ActivationMap, WrongValuesAlignOnlyByASplitThatIsKnown) {
  const auto whole = Values::random({8, 64}, 9);
  const auto wrong = Values::random({8, 32}, 10);
  std::vector<KnownSplit> known;
  const auto alignment = [&] { return align_activation(view(wrong), view(whole), {}, known)->alignment; };
  EXPECT_EQ(alignment(), Alignment::kGuessed);
  known.push_back({.indices = index_range(32, 32), .whole = 64});
  EXPECT_EQ(alignment(), Alignment::kProved);
  known.back().is_declared = true;
  EXPECT_EQ(alignment(), Alignment::kDeclared);
}

}  // namespace
}  // namespace rankwise::check
