#include "process/line_tagger.hpp"

#include <gtest/gtest.h>

namespace rankwise::process {
namespace {

std::string tagged(const std::vector<std::pair<std::string, double>>& writes) {
  LineTagger tagger(2);
  std::string lines;
  for (const auto& [bytes, time] : writes) {
    tagger.feed(bytes, time, lines);
  }
  tagger.finish(lines);
  return lines;
}

TEST(LineTagger, GivesTheSameLinesWhereverTheBytesAreCut) {
  const std::string text = "one\n\ntwo\r\nthree\r\n[rank2]: own tag\n[rank1]: quoted\nlast";
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    EXPECT_EQ(tagged({{text.substr(0, cut), 0}, {text.substr(cut), 0}}),
              "[rank2]: one\n[rank2]: \n[rank2]: two\n[rank2]: three\n[rank2]: own tag\n[rank2]: [rank1]: quoted\n"
              "[rank2]: last\n");
  }
}

TEST(LineTagger, ShowsAProgressBarOnceASecondAndAtItsEnd) {
  EXPECT_EQ(tagged({{"\r1%\r2%\r3%", 0}, {"\r4%", 0.5}, {"\r5%", 1}, {"\r100%\n", 1.5}}),
            "[rank2]: 1%\n[rank2]: 4%\n[rank2]: 100%\n");
  EXPECT_EQ(tagged({{"1%\r2%\r3%\r", 0}}), "[rank2]: 1%\n[rank2]: 3%\n");
}

TEST(LineTagger, PassesOnAnEndlessLineInPiecesOfWholeCharacters) {
  LineTagger tagger(2);
  std::string euros;
  while (euros.size() < 60000) {
    euros += "€";
  }
  size_t passed = 0;
  for (int i = 0; i < 100; ++i) {
    std::string lines;
    tagger.feed(euros, 0, lines);
    ASSERT_LE(tagger.unfinished().size(), LineTagger::kLongestLine);
    if (!lines.empty()) {
      ASSERT_TRUE(lines.starts_with("[rank2]: €") && lines.ends_with("€\n"));
      passed += lines.size() - std::string("[rank2]: \n").size();
    }
  }
  EXPECT_EQ(passed + tagger.unfinished().size(), 100 * euros.size());
}

}  // namespace
}  // namespace rankwise::process
