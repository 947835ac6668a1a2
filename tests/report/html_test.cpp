#include <gmock/gmock.h>

#include <limits>

#include "sample_report.hpp"

namespace rankwise::report {
namespace {

using testing::HasSubstr;
using testing::Not;

size_t occurrences(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

/// The y coordinate of each tensor's point in the chart. It grows downwards.
std::vector<double> point_ys(const std::string& page) {
  std::vector<double> result;
  for (size_t at = page.find("<circle class"); at != std::string::npos; at = page.find("<circle class", at + 1)) {
    result.push_back(std::stod(page.substr(page.find("cy=\"", at) + 4, 10)));
  }
  return result;
}

TEST(Html, HoldsEveryPartAndLoadsNothing) {
  const std::string page = render_html(sample_mismatch());
  for (const std::string id : {"verdict", "findings", "command", "chart", "first-wrong", "heat-map", "tensors"}) {
    EXPECT_EQ(occurrences(page, " id=\"" + id + '"'), 1U) << id;
  }
  for (const char* link : {"src=", "href=", "url(", "@import"}) {
    EXPECT_EQ(occurrences(page, link), 0U) << link;
  }
}

TEST(Html, LeavesOutFiguresThatHaveNoData) {
  const std::string page = render_html(Report{});
  EXPECT_THAT(page, HasSubstr(">INCONCLUSIVE<"));
  EXPECT_THAT(page, Not(HasSubstr("<svg")));
  Report report = sample_mismatch();
  report.findings.front().map = ErrorMap{10, 16, 2, 2, {0}, {}};
  EXPECT_THAT(render_html(report), Not(HasSubstr("id=\"heat-map\"")));
}

TEST(Html, UsersTextAddsNoMarkup) {
  const std::string plain = render_html(sample_filled_with("name"));
  const std::string marked = render_html(sample_filled_with("</script><img onerror=\"f()\">{}\xff"));
  for (const char* character : {"<", ">", "\"", "\xff"}) {
    EXPECT_EQ(occurrences(marked, character), occurrences(plain, character)) << character;
  }
  EXPECT_THAT(marked, HasSubstr("&#60;/script&#62;&#60;img"));
}

TEST(Html, TheChartIsLogarithmicWithZeroBelowAndInfinityAbove) {
  Report report;
  for (const double error : {0.0, 1e-9, 1e-6, 1e-3, std::numeric_limits<double>::infinity()}) {
    report.tensors.push_back({0, Phase::kForward, "x", {}, error, 0, 0, false});
  }
  const std::vector<double> y = point_ys(render_html(report));
  ASSERT_EQ(y.size(), 5U);
  EXPECT_GT(y[0], y[1]);
  EXPECT_GT(y[1], y[2]);
  EXPECT_NEAR(y[1] - y[2], y[2] - y[3], 0.2);
  EXPECT_GT(y[3], y[4]);
  EXPECT_GT(y[4], 0);
}

TEST(Html, OneWrongTensorAmongThousandsStaysVisible) {
  Report report;
  report.tensors.assign(20'000, {0, Phase::kForward, "x", {4}, 1e-3, 1e-3, 1e-2, false});
  report.tensors[12'345] = {0, Phase::kForward, "culprit", {4}, 1e-5, 1e-7, 1e-6, true};
  const std::string page = render_html(report);
  EXPECT_LT(point_ys(page).size(), 1000U);
  EXPECT_EQ(occurrences(page, "<circle class=\"wrong\""), 1U);
  EXPECT_EQ(occurrences(page, "<tr"), 20'001U);
  EXPECT_EQ(occurrences(page, " hidden>"), 19'000U);
}

TEST(Html, TheHeatMapDrawsEveryCellAndNamesEachShardsRanks) {
  const std::string page = render_html(sample_mismatch());
  EXPECT_EQ(occurrences(page, "class=\"cell\""), 4U);
  EXPECT_EQ(occurrences(page, "class=\"shard\""), 2U);
  EXPECT_THAT(page, HasSubstr(">ranks 0 and 1</text>"));
  EXPECT_THAT(page, HasSubstr("ranks 2 and 3: rows 0-9, columns 8-15"));
}

}  // namespace
}  // namespace rankwise::report
