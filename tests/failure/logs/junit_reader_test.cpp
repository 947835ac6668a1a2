#include <gmock/gmock.h>

#include "failure/logs/recorded_lines.hpp"

namespace rankwise::failure {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

std::string document(const std::string& cases) {
  return R"(<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="all">)" + cases +
         "</testsuite></testsuites>\n";
}

std::string one_case(const std::string& content) {
  return document(R"(<testcase classname="test_a" name="test_b">)" + content + "</testcase>");
}

std::vector<std::string> junit_lines(const std::string& content) {
  const RecordedLines recorded = record_lines(one_case(content));
  EXPECT_THAT(recorded.notes, IsEmpty());
  EXPECT_EQ(recorded.logs.size(), 1);
  return recorded.logs.at(0).lines;
}

TEST(JunitReader, NamesCasesAsTheirRunnersDo) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"(classname="tests.test_a" name="test_b[1.5-x]")", "tests/test_a.py::test_b[1.5-x]"},
      {R"(classname="tests.test_a.TestB.TestC" name="test_d")", "tests/test_a.py::TestB::TestC::test_d"},
      {R"(classname="TestB" name="test_c" file="distributed/test_a.py")", "distributed/test_a.py::TestB::test_c"},
      {R"(classname="test_a.TestB" name="test_c" file="base.py")", "test_a.py::TestB::test_c"},
      {R"(classname="Ring" name="Sums" file="ring_test.cpp")", "Ring.Sums"},
      {R"(classname="ring" name="ring")", "ring"},
      {R"(classname="" name="a&#10;#x1B[31mb")", "ab"},
  };
  for (const auto& [attributes, id] : cases) {
    EXPECT_EQ(record_lines(document("<testcase " + attributes + "/>")).logs.at(0).origin.test, id);
  }
}

TEST(JunitReader, KnowsTheOutcomeBeforeTheOutput) {
  const RecordedLines recorded = record_lines(document(
      R"(<testcase name="a"><system-out>x</system-out><error>y</error><system-err><![CDATA[<z> & w]]></system-err>)"
      R"(</testcase><testcase name="b"><skipped message="s">t</skipped></testcase><testcase name="c">)"
      R"(<flakyFailure><system-out>u</system-out></flakyFailure></testcase><system-err>v</system-err>)"));
  ASSERT_EQ(recorded.logs.size(), 4);
  EXPECT_TRUE(recorded.logs[0].origin.test_failed);
  EXPECT_THAT(recorded.logs[0].lines, ElementsAre("x", "y", "<z> & w"));
  for (const int passed : {1, 2}) {
    EXPECT_FALSE(recorded.logs[passed].origin.test_failed);
    EXPECT_THAT(recorded.logs[passed].lines, IsEmpty());
  }
  EXPECT_EQ(recorded.logs[3].origin.test, "");
  EXPECT_THAT(recorded.logs[3].lines, ElementsAre("v"));
}

TEST(JunitReader, GivesTheMessageUnlessTheTextRepeatsIt) {
  EXPECT_THAT(junit_lines(R"(<failure message="a&#10;b" type="KeyError"/>)"), ElementsAre("KeyError: a", "b"));
  EXPECT_THAT(junit_lines(R"(<failure message="KeyError: a">E   KeyError: a</failure>)"),
              ElementsAre("E   KeyError: a"));
}

TEST(JunitReader, ReadsBytesThatXmlForbids) {
  EXPECT_THAT(junit_lines("<failure>#x1B[31ma&#27;[0m \x1b[1mb\xff#x07 R&D &lt;&#xe9;&gt; #x41</failure>"),
              ElementsAre("a b R&D <é> #x41"));
}

TEST(JunitReader, DecodesALongTextAndDropsWhatIsNoCharacter) {
  std::string content;
  for (int i = 0; i < 50'000; ++i) {
    content += "&amp;é#x07&#x65e5;caf\xe9 &#55357;\n";
  }
  EXPECT_THAT(junit_lines("<failure>" + content + "</failure>"), testing::Each("&é日café"));
}

TEST(JunitReader, ExpandsNoEntities) {
  const RecordedLines recorded =
      record_lines(R"(<!DOCTYPE testsuite [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;"><!ENTITY c SYSTEM "other.txt">]>)"
                   R"(<testsuite><testcase name="t"><failure>&b; &c;</failure></testcase></testsuite>)");
  EXPECT_THAT(recorded.logs.at(0).lines, ElementsAre("&b; &c;"));
}

TEST(JunitReader, KeepsWhatPrecedesACutAnywhere) {
  const std::string whole = one_case(R"(<failure message="m">first line)"
                                     "\n<![CDATA[é second]]> &amp; m</failure>");
  for (size_t size = whole.find("first line") + 10; size < whole.size() - 1; ++size) {
    const RecordedLines recorded = record_lines(whole.substr(0, size));
    EXPECT_THAT(recorded.logs.at(0).lines, Contains("first line")) << size;
    EXPECT_TRUE(recorded.logs.back().cut_off) << size;
    EXPECT_THAT(recorded.notes, ElementsAre(HasSubstr("XML is cut off"))) << size;
  }
}

TEST(JunitReader, NamesTheLineOfDamage) {
  EXPECT_THAT(record_lines(one_case("\n<failure>a</error>")).notes,
              ElementsAre(HasSubstr("line 2 (Start-end tags mismatch)")));
}

TEST(JunitReader, ReadsDocumentsThatFollowOneAnother) {
  const RecordedLines recorded = record_lines(one_case("") + one_case("<failure/>"));
  EXPECT_THAT(recorded.notes, IsEmpty());
  EXPECT_TRUE(recorded.logs.at(1).origin.test_failed);
}

TEST(JunitReader, ReadsPastAMessageOfAnyLength) {
  const std::string filler(5'000'000, 'x');
  EXPECT_THAT(junit_lines("<failure message=\"a" + filler + "\">" + filler + "b\nc</failure>"),
              ElementsAre(StartsWith("axx"), EndsWith("xxb"), "c"));
}

TEST(JunitReader, LeavesOtherTextWithBracketsToBeALog) {
  for (const std::string line : {"<details><summary>log</summary>", "<!-- a template -->", "<?xml is a log"}) {
    EXPECT_THAT(record_lines(line + "\nError\n").logs.at(0).lines, ElementsAre(line, "Error"));
  }
}

}  // namespace
}  // namespace rankwise::failure
