#include <gmock/gmock.h>

#include <tuple>

#include "sample_report.hpp"

namespace rankwise::report {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

TEST(Text, AMismatchLeadsWithThePlaceAndAlignsItsEvidence) {
  EXPECT_EQ(render_text(sample_mismatch(), false),
            "MISMATCH  first wrong at step 0, init: proj.weight [10, 16], on ranks 2 and 3\n"
            "  cause     transport: scatter #1 delivered other bytes than rank 0 sent\n"
            "  where     columns 8-15 (80 of 160 elements)\n"
            "  called at train.py:41 in shard_weight\n"
            "  size      error 0.71 of the tensor's norm; rounding alone explains up to 1.2e-7\n"
            "  also      57 later tensors differ as a consequence; 412 compared, 3 not compared\n"
            "  subject   4 ranks against 1 rank\n"
            "  removed   dropout\n"
            "  note      one thread in every run\n"
            "  logs      runs/a\n"
            "  again     rankwise check -n 4 train.py\n");
}

TEST(Text, RoundingSaysWhatWouldHaveBeenSeen) {
  Report report{.verdict = Verdict::kRounding, .sensitivity = 2.4e-6};
  EXPECT_EQ(render_text(report, false),
            "ROUNDING  the runs differ by rounding only; a relative error of 2.4e-6 would have been seen\n");
}

TEST(Text, UncheckedItemsAreGroupedByTheirReason) {
  Report report{.verdict = Verdict::kRounding,
                .unchecked = {{"a", "it never moved"}, {"b", "it is sparse"}, {"c", "it never moved"}}};
  EXPECT_THAT(render_text(report, false), HasSubstr("a, c: it never moved\n"));
  EXPECT_THAT(render_text(report, false), HasSubstr("b: it is sparse\n"));
}

TEST(Text, AFailureSaysWhichRunDiedAndKeepsTheTracebacksLines) {
  Report report{.verdict = Verdict::kFailed, .logs_removed = true};
  Finding& finding = report.findings.emplace_back();
  finding.ranks = {1};
  finding.details = {{"log", "Traceback:\n  File \"a.py\"\nValueError\n"}};
  EXPECT_THAT(render_text(report, false), StartsWith("FAILED  the run failed on rank 1\n"));
  finding.run = "reference";
  EXPECT_THAT(render_text(report, false), StartsWith("FAILED  the reference run failed on rank 1\n"));
  EXPECT_THAT(render_text(report, false),
              HasSubstr("  log       Traceback:\n              File \"a.py\"\n            ValueError\n  logs"));
}

TEST(Text, InconclusiveLeadsWithTheReason) {
  Report report{.verdict = Verdict::kInconclusive, .reason = "no module was called"};
  EXPECT_THAT(render_text(report, false), StartsWith("INCONCLUSIVE  no module was called\n"));
}

TEST(Text, SuggestsKeepingLogsOnlyWhenSomethingIsWrong) {
  Report report{.verdict = Verdict::kMismatch};
  EXPECT_THAT(render_text(report, false), Not(HasSubstr("--out")));
  report.logs_removed = true;
  EXPECT_THAT(render_text(report, false), HasSubstr("--out DIR"));
  report.verdict = Verdict::kIdentical;
  EXPECT_THAT(render_text(report, false), Not(HasSubstr("--out")));
}

TEST(Text, ListsFourFurtherFindingsAndCountsTheRest) {
  Report report = sample_mismatch();
  for (int i = 1; i <= 7; ++i) {
    report.findings.push_back(report.findings.front());
    report.findings.back().name = "layer" + std::to_string(i);
  }
  const std::string text = render_text(report, false);
  EXPECT_THAT(text, HasSubstr("  and       step 0, init: layer4 [10, 16], on ranks 2 and 3: transport: scatter #1 "
                              "delivered other bytes ...\n"));
  EXPECT_THAT(text, Not(HasSubstr("layer5")));
  EXPECT_THAT(text, HasSubstr("3 more findings"));
}

TEST(Text, WrapsProseWithoutLosingAWordButNeverTheCommand) {
  Report report{.verdict = Verdict::kOk};
  std::string words = "word";
  for (int i = 1; i < 30; ++i) {
    words += " word";
  }
  report.notes = {words};
  report.command.assign(30, "word");
  // 12 columns of label and 19 words make 106 columns; a twentieth would make 111.
  EXPECT_EQ(render_text(report, false), "OK  nothing went wrong\n  note      " + words.substr(0, 94) +
                                            "\n            " + words.substr(95) + "\n  again     " + words + "\n");
}

TEST(Text, QuotesTheCommandForAShell) {
  Report report{.verdict = Verdict::kOk, .command = {"--lr=3e-4", "", "a b", "it's", "$HOME", "a\n'b\\"}};
  EXPECT_THAT(render_text(report, false), EndsWith(R"(--lr=3e-4 '' 'a b' 'it'\''s' '$HOME' $'a\n\'b\\')"
                                                   "\n"));
}

TEST(Text, UsersTextCannotDriveTheTerminal) {
  const std::string text = render_text(sample_filled_with("\x1b[2J\r\xc2\x9b"), false);
  EXPECT_EQ(text.find_first_of("\x1b\r\x9b"), std::string::npos);
  EXPECT_THAT(text, HasSubstr(R"(\x1b[2J\x0d\xc2\x9b)"));
}

TEST(Text, ColoursTheVerdictOnRequest) {
  EXPECT_THAT(render_text(sample_mismatch(), true), StartsWith("\x1b[1;31mMISMATCH\x1b[0m"));
}

TEST(Printable, KeepsValidTextAndEscapesBrokenBytes) {
  EXPECT_EQ(printable("größe 層 😀\n"), "größe 層 😀\n");
  EXPECT_EQ(printable("\xff \xc0\xaf \xed\xa0\x80 \xe5\xb1"), R"(\xff \xc0\xaf \xed\xa0\x80 \xe5\xb1)");
}

TEST(Printable, EscapesControlsAndBidirectionalOverridesAndNotTheirNeighbours) {
  EXPECT_EQ(printable("\t\x7f\u009f\u061c\u200f\u2028\u202e\u2069\xf4\x90\x80\x80"),
            R"(\x09\x7f\xc2\x9f\xd8\x9c\xe2\x80\x8f\xe2\x80\xa8\xe2\x80\xae\xe2\x81\xa9\xf4\x90\x80\x80)");
  EXPECT_EQ(printable("~\u00a0\u200d\u2027\u202f\u206a\ufffd"), "~\u00a0\u200d\u2027\u202f\u206a\ufffd");
}

TEST(Ranks, RunsOfThreeOrMoreBecomeRanges) {
  EXPECT_EQ(describe_ranks({2}), "rank 2");
  EXPECT_EQ(describe_ranks({3, 2, 3}), "ranks 2 and 3");
  EXPECT_EQ(describe_ranks({0, 1, 2, 3, 4, 5, 6, 7, 9}), "ranks 0-7 and 9");
  EXPECT_EQ(describe_ranks({0, 1, 4, 5, 6}), "ranks 0, 1 and 4-6");
}

TEST(Verdicts, HaveTheReleasedNamesAndExitStatuses) {
  for (const auto& [verdict, name, status] : {std::tuple{Verdict::kIdentical, "identical", 0},
                                              {Verdict::kRounding, "rounding", 0},
                                              {Verdict::kClose, "close", 0},
                                              {Verdict::kMismatch, "mismatch", 1},
                                              {Verdict::kOk, "ok", 0},
                                              {Verdict::kFailed, "failed", 1},
                                              {Verdict::kInconclusive, "inconclusive", 3}}) {
    EXPECT_STREQ(to_string(verdict), name);
    EXPECT_EQ(exit_status(verdict), status);
  }
}

}  // namespace
}  // namespace rankwise::report
