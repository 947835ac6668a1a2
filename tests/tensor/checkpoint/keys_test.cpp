#include "tensor/checkpoint/keys.hpp"

#include <gtest/gtest.h>

namespace rankwise::tensor {
namespace {

using Keys = std::vector<std::string>;

std::string pairs_of(const Keys& expected, const Keys& actual) {
  const KeyMatch match = match_keys(expected, actual);
  EXPECT_EQ(match.pairs.size() + match.only_expected.size(), expected.size());
  EXPECT_EQ(match.pairs.size() + match.only_actual.size(), actual.size());
  std::string text;
  for (const auto& [expected_key, actual_key] : match.pairs) {
    text += (text.empty() ? "" : " ") + expected_key + "=" + actual_key;
  }
  return text;
}

TEST(Keys, IgnoresWrappersAtAnyDepthAndSaysSo) {
  const Keys actual{"module.a._fsdp_wrapped_module.w", "module.b._orig_mod.w"};
  EXPECT_EQ(pairs_of({"a.w", "b.w"}, actual), "a.w=" + actual[0] + " b.w=" + actual[1]);
  EXPECT_EQ(match_keys({"a.w", "b.w"}, actual).stripped.size(), 3U);
  EXPECT_TRUE(match_keys(actual, actual).stripped.empty());
}

TEST(Keys, InfersAPrefixThatAccountsForAWholeSide) {
  EXPECT_EQ(pairs_of({"a.w", "b.w"}, {"student.a.w", "student.b.w", "step"}), "a.w=student.a.w b.w=student.b.w");
  EXPECT_EQ(pairs_of({"model.w", "step"}, {"state_dict.w", "step"}), "model.w=state_dict.w step=step");
  EXPECT_EQ(pairs_of({"model.w", "x"}, {"app.model.w", "y"}), "model.w=app.model.w");
}

TEST(Keys, PrefersAPrefixThatPairsEverythingToAnEqualName) {
  EXPECT_EQ(pairs_of({"w", "model.w"}, {"model.w", "model.model.w"}), "model.w=model.model.w w=model.w");
}

TEST(Keys, DoesNotTakeAModulesNameForAPrefix) {
  EXPECT_EQ(pairs_of({"encoder.w"}, {"decoder.w"}), "");
  EXPECT_EQ(pairs_of({"a", "bias"}, {"a", "head.bias"}), "a=a");
}

TEST(Keys, PairsNothingThatHasTwoPartners) {
  EXPECT_EQ(pairs_of({"w"}, {"student.w", "teacher.w"}), "");
  EXPECT_EQ(pairs_of({"a.w"}, {"module.a.w", "a.module.w"}), "");
  EXPECT_EQ(match_keys({"w"}, {"student.w", "teacher.w"}).ambiguities.size(), 1U);
}

TEST(Keys, AnUnnamedTensorPairsWithAnOnlyTensor) {
  EXPECT_EQ(pairs_of({""}, {"w"}), "=w");
  EXPECT_EQ(pairs_of({""}, {"v", "w"}), "");
}

TEST(Keys, NumbersInNamesSortByValue) { EXPECT_EQ(pairs_of({"a.10", "a.2"}, {"a.10", "a.2"}), "a.2=a.2 a.10=a.10"); }

}  // namespace
}  // namespace rankwise::tensor
