#include "failure/links/analysis.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <functional>

#include "failure/links/trials/trial_list.hpp"

namespace rankwise::failure::trials {
namespace {

using enum Operation;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using State = report::LinkTable::Link::State;

/// Changes a rank's outcome. The peer is its sender in a send/recv, its receiver in a timing, and otherwise -1.
using Fault = std::function<void(const Trial& trial, int rank, int peer, Outcome& outcome)>;

std::vector<Journal> journals_of(int world, const Fault& fault) {
  const std::vector<Trial> plan = plan_trials(world);
  std::vector<Journal> journals(world);
  for (int rank = 0; rank < world; ++rank) {
    journals[rank] = {.identity = {world, "fabric", "node", "cpu", "0-3"}, .complete = true};
    for (size_t index = 0; index < plan.size(); ++index) {
      const Trial& trial = plan[index];
      const auto link = std::ranges::find_if(trial.links, [&](Link one) { return one[0] == rank || one[1] == rank; });
      if (!trial.links.empty() && link == trial.links.end()) {
        continue;
      }
      const int end = trial.operation == kTiming ? 1 : 0;
      const int peer = trial.links.empty() || (*link)[end] == rank ? -1 : (*link)[end];
      Outcome& outcome = journals[rank].outcomes[index];
      if (trial.operation == kTiming && peer >= 0) {
        outcome = {.latency_seconds = 25e-6, .bytes_per_second = 2e9};
      }
      fault(trial, rank, peer, outcome);
    }
  }
  return journals;
}

report::Report report_on(int world, const Fault& fault) { return analyse(journals_of(world, fault), {}); }

void no_fault(const Trial&, int, int, Outcome&) {}

Damage wrong_from(int sender, int elements = 1) { return {.sender = sender, .wrong = elements, .elements = 1000}; }

void flip_from_2_to_1(const Trial& trial, int rank, int peer, Outcome& outcome) {
  if (trial.operation == kSendRecv && peer == 2 && rank == 1) {
    outcome.damage.push_back(wrong_from(2));
  } else if (trial.operation == kAllGather && rank == 0) {
    outcome.damage.push_back(wrong_from(3));  // As a ring would pass it on.
  } else if (trial.operation == kAllReduce) {
    outcome.damage.push_back(wrong_from(-1));
  }
}

void scatter_ignores_strides(const Trial& trial, int, int, Outcome& outcome) {
  if (trial.operation == kScatter && trial.layout == Layout::kColumns) {
    outcome.damage.push_back(wrong_from(trial.root, 900));
  }
}

/// The journals of a run that ended in the first trial of `operation`, which `inside` never left.
std::vector<Journal> cut_short(Operation operation, const std::vector<int>& inside, Outcome::Kind of_others) {
  const std::vector<Trial> plan = plan_trials(4);
  const auto index = static_cast<size_t>(std::ranges::find(plan, operation, &Trial::operation) - plan.begin());
  std::vector<Journal> journals = journals_of(4, no_fault);
  for (Journal& journal : journals) {
    journal.complete = false;
    journal.outcomes.erase(journal.outcomes.upper_bound(index), journal.outcomes.end());
    journal.outcomes[index] = {.kind = of_others, .error = "gave up"};
  }
  for (const int rank : inside) {
    journals[rank].outcomes.erase(index);
    journals[rank].unfinished = index;
  }
  return journals;
}

TEST(LinksAnalysis, ASoundBackendIsOkAndEightRanksFitOneScreen) {
  const report::Report report = report_on(8, no_fault);
  EXPECT_EQ(report.verdict, report::Verdict::kOk);
  EXPECT_THAT(report.notes, IsEmpty());
  const std::string text = report::render_text(report, false);
  EXPECT_THAT(text, AllOf(HasSubstr("on every link"), HasSubstr("0     node  cpu     0-3   -     25/2  25/2")));
  EXPECT_LE(std::ranges::count(text, '\n'), 30);
}

TEST(LinksAnalysis, OneRankHasNoLinksToVouchFor) {
  const report::Report report = report_on(1, no_fault);
  EXPECT_EQ(report.verdict, report::Verdict::kOk);
  EXPECT_THAT(report::render_text(report, false), Not(HasSubstr("link")));
}

TEST(LinksAnalysis, CollectivesAreFoldedUnderTheBadLinkThatTheyCrossed) {
  const report::Report report = report_on(9, flip_from_2_to_1);
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].cause, report::Cause::kTransport);
  EXPECT_THAT(report.findings[0].links, ElementsAre(Link{2, 1}));
  EXPECT_THAT(report::render_text(report, false),
              AllOf(HasSubstr("all_reduce, all_gather"), HasSubstr(" .X-......\n")));
}

TEST(LinksAnalysis, AnOperationThatIsWrongOnAllLinksIsTheBackends) {
  const report::Report report = report_on(4, scatter_ignores_strides);
  EXPECT_EQ(report.verdict, report::Verdict::kFailed);
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].name, "scatter");
  EXPECT_THAT(report.findings[0].links, IsEmpty());
  EXPECT_THAT(report.findings[0].ranks, IsEmpty());
  EXPECT_THAT(report::render_text(report, false), HasSubstr("contiguous tensors and all links are fine"));
}

TEST(LinksAnalysis, ABadLinkDoesNotHideABadBackend) {
  const report::Report report = report_on(4, [](const Trial& trial, int rank, int peer, Outcome& outcome) {
    flip_from_2_to_1(trial, rank, peer, outcome);
    scatter_ignores_strides(trial, rank, peer, outcome);
  });
  ASSERT_EQ(report.findings.size(), 2);
  EXPECT_THAT(report.findings[0].links, ElementsAre(Link{2, 1}));
  EXPECT_EQ(report.findings[1].name, "scatter");
}

TEST(LinksAnalysis, AWrongReductionIsNamed) {
  const report::Report report = report_on(2, [](const Trial& trial, int, int, Outcome& outcome) {
    if (trial.operation == kAllReduce && trial.reduction == Reduction::kMax && trial.dtype == tensor::DType::kI8) {
      outcome.damage.push_back(wrong_from(-1, 400));
    }
  });
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].summary, "fabric's all_reduce is wrong for max of int8");
}

TEST(LinksAnalysis, WithoutSendRecvALinkTakesTwoKindsOfCollectiveToConvict) {
  for (const bool both : {false, true}) {
    const report::Report report = report_on(4, [&](const Trial& trial, int rank, int, Outcome& outcome) {
      if (trial.operation == kSendRecv) {
        outcome.kind = Outcome::Kind::kRefused;
      } else if (rank == 3 &&
                 ((trial.operation == kScatter && trial.root == 0) || (both && trial.operation == kAllToAll))) {
        outcome.damage.push_back(wrong_from(0));
      }
    });
    ASSERT_EQ(report.findings.size(), 1);
    EXPECT_EQ(report.findings[0].name, both ? "" : "scatter");
    EXPECT_EQ(report.link_table->links[2].state, both ? State::kWrong : State::kOk);
  }
}

TEST(LinksAnalysis, WhatIsRefusedIsLackingAndNoFailure) {
  const report::Report report = report_on(2, [](const Trial& trial, int, int, Outcome& outcome) {
    if (trial.operation == kGather || trial.dtype == tensor::DType::kI16 || trial.reduction == Reduction::kAvg) {
      outcome.kind = Outcome::Kind::kRefused;
    }
  });
  EXPECT_EQ(report.verdict, report::Verdict::kOk);
  const auto& operations = report.link_table->operations;
  EXPECT_THAT(operations.at(static_cast<size_t>(kGather)).lacking, ElementsAre("everything"));
  EXPECT_THAT(operations.at(static_cast<size_t>(kAllReduce)).lacking, ElementsAre("int16", "avg"));
}

TEST(LinksAnalysis, ABackendThatRefusesEverythingDoesNotPass) {
  const report::Report report = report_on(2, [](const Trial& trial, int, int, Outcome& outcome) {
    if (trial.operation != kBarrier) {
      outcome = {.kind = Outcome::Kind::kRefused, .error = "no adapter"};
    }
  });
  EXPECT_EQ(report.verdict, report::Verdict::kInconclusive);
  EXPECT_THAT(report.reason, HasSubstr("no adapter"));
}

TEST(LinksAnalysis, AnErrorOnOneLinkIsAFailure) {
  const report::Report report = report_on(3, [](const Trial& trial, int rank, int peer, Outcome& outcome) {
    if (trial.operation == kSendRecv && rank == 0 && peer == 2) {
      outcome = {.kind = Outcome::Kind::kRefused, .error = "bad checksum"};
    }
  });
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].cause, report::Cause::kException);
  EXPECT_THAT(report.findings[0].links, ElementsAre(Link{2, 0}));
}

TEST(LinksAnalysis, ASlowLinkIsOnlyANoteAndIsNotSlowForLeavingTheHost) {
  std::vector<Journal> journals = journals_of(4, [](const Trial& trial, int rank, int peer, Outcome& outcome) {
    if (trial.operation == kTiming && (rank == 3 || peer == 3 || (rank == 0 && peer == 1))) {
      outcome.bytes_per_second /= 20;
    }
  });
  journals[3].identity.host = "other";
  const report::Report report = analyse(journals, {});
  EXPECT_EQ(report.verdict, report::Verdict::kOk);
  EXPECT_THAT(report.notes, ElementsAre(testing::EndsWith(": 0 to 1")));
}

TEST(LinksAnalysis, ACrashIsReportedWithItsTrial) {
  const report::Report report =
      analyse(cut_short(kBroadcast, {2}, Outcome::Kind::kLostPeer), {{.cause = report::Cause::kSignal, .ranks = {2}}});
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].cause, report::Cause::kSignal);
  EXPECT_EQ(report.findings[0].details.at(0).text, "broadcast of float32, odd size, contiguous, root 0");
}

TEST(LinksAnalysis, AHangIsBlamedOnTheRankThatNeverReturnedAndNotOnThoseThatGaveUp) {
  const report::Report report = analyse(cut_short(kAllGather, {1}, Outcome::Kind::kTimedOut),
                                        {{.cause = report::Cause::kHang, .ranks = {0, 2, 3}}});
  ASSERT_EQ(report.findings.size(), 1);
  EXPECT_EQ(report.findings[0].cause, report::Cause::kHang);
  EXPECT_EQ(report.findings[0].name, "all_gather");
  EXPECT_THAT(report.findings[0].ranks, ElementsAre(1));
}

TEST(LinksAnalysis, RanksThatEndEarlyInSilenceDoNotPass) {
  EXPECT_EQ(analyse(cut_short(kGather, {}, Outcome::Kind::kDone), {}).verdict, report::Verdict::kInconclusive);
  EXPECT_EQ(analyse(std::vector<Journal>(2), {}).verdict, report::Verdict::kInconclusive);
}

}  // namespace
}  // namespace rankwise::failure::trials
