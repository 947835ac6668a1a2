#include "operators/command.hpp"

#include <gmock/gmock.h>

#include <cmath>

namespace rankwise::operators {
namespace {

using report::Verdict;

Fault fault_of(const std::string& name, int rank, double time, bool is_warning = false) {
  return {{.cause = report::Cause::kOperator,
           .ranks = {rank},
           .step = 2,
           .phase = report::Phase::kBackward,
           .name = "block \"0\"\n",
           .operator_name = name},
          is_warning,
          time};
}

class OperatorLogs : public testing::Test {
 protected:
  report::Report conclude(Verdict of_job = Verdict::kOk) {
    report::Report report{.verdict = of_job};
    const std::vector<ProcessLog> logs = read_logs(folder_.path());
    add_verdict(logs, merge_faults(logs), report);
    return report;
  }

  process::Workspace folder_{""};
  LogWriter first_{folder_.path()};
  LogWriter second_{folder_.path()};
};

TEST_F(OperatorLogs, TheLatestCountsOfAllProcessesAreAdded) {
  first_.add(Tally{{"aten::mm", 1, 1}});
  first_.add(Tally{{"aten::mm", 9, 3}});
  second_.add(Tally{{"aten::mm", 4, 2}});
  const report::Report report = conclude();
  EXPECT_EQ(report.verdict, Verdict::kOk);
  EXPECT_EQ(std::pair(report.compared, report.not_compared), std::pair(5L, 8L));
  EXPECT_EQ(report.unchecked.at(0).name, "8 further calls");
}

TEST_F(OperatorLogs, NothingJudgedIsNoPassAndAFailedJobStaysFailed) {
  first_.add(Tally{{"aten::randn", 5}, "it is random"});
  EXPECT_EQ(conclude().verdict, Verdict::kInconclusive);
  first_.add(Tally{{"aten::mm", 1, 1}});
  EXPECT_EQ(conclude(Verdict::kFailed).verdict, Verdict::kFailed);
}

TEST_F(OperatorLogs, AWrongCallCountsEvenIfItsProcessDiesBeforeDescribingIt) {
  first_.add(Tally{{.name = "aten::mm", .calls = 1, .judged = 1, .wrong = 1}});
  const report::Report report = conclude();
  EXPECT_EQ(report.verdict, Verdict::kMismatch);
  EXPECT_EQ(report.findings.at(0).operator_name, "aten::mm");
}

TEST_F(OperatorLogs, TheEarliestFaultLeadsWithAllItsRanks) {
  first_.add(fault_of("aten::index_add", 0, 1, /*is_warning=*/true));
  first_.add(fault_of("aten::gelu", 0, 3));
  first_.add(fault_of("aten::mm", 0, 4));
  second_.add(fault_of("aten::mm", 1, 2));
  second_.add(Tally{{.name = "aten::mm", .calls = 1, .judged = 1, .wrong = 1, .worst = HUGE_VAL}});
  const report::Report report = conclude(Verdict::kFailed);
  EXPECT_EQ(report.verdict, Verdict::kMismatch);
  ASSERT_EQ(report.findings.size(), 2);
  EXPECT_EQ(report.headline, "aten::mm is wrong at step 2, backward: block \"0\"\\n, on ranks 0 and 1");
  EXPECT_EQ(report.warnings.at(0).operator_name, "aten::index_add");
  EXPECT_EQ(report.operators.at(0).worst, HUGE_VAL);
}

}  // namespace
}  // namespace rankwise::operators
