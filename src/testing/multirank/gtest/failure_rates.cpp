#include "testing/multirank/gtest/failure_rates.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <map>

#include "report/escape.hpp"

namespace rankwise::testing {
namespace {

class FailureRates : public ::testing::EmptyTestEventListener {
 public:
  void count(const std::string& test, const std::string& cause) {
    RunCounts& counts = counts_[test];
    ++counts.runs;
    if (!cause.empty()) {
      ++counts.failures;
      ++counts.causes[cause];
    }
    // GoogleTest's XML holds only the last run, so each run records the totals so far.
    if (counts.runs > 1) {
      ::testing::Test::RecordProperty("rankwise_runs", counts.runs);
      ::testing::Test::RecordProperty("rankwise_failures", counts.failures);
      ::testing::Test::RecordProperty("rankwise_flaky", counts.is_flaky() ? "true" : "false");
    }
  }

 private:
  struct RunCounts {
    [[nodiscard]] bool is_flaky() const { return failures > 0 && failures < runs; }

    int runs = 0;
    int failures = 0;
    std::map<std::string, int> causes;
  };

  void OnTestProgramEnd(const ::testing::UnitTest& /*tests*/) override {
    for (const auto& [test, counts] : counts_) {
      if (counts.runs > 1 && counts.failures > 0) {
        fmt::print("{} {}: failed {} of {} runs ({:.3g}%)\n", counts.is_flaky() ? "FLAKY" : "FAILING", test,
                   counts.failures, counts.runs, 100.0 * counts.failures / counts.runs);
        for (const auto& [cause, count] : counts.causes) {
          fmt::print("  {} x {}\n", count, report::one_line(cause));
        }
      }
    }
    std::fflush(stdout);
  }

  std::map<std::string, RunCounts> counts_;
};

}  // namespace

void count_run(const std::string& test, const std::string& cause) {
  static FailureRates* const kRates = [] {
    auto* rates = new FailureRates;
    ::testing::UnitTest::GetInstance()->listeners().Append(rates);
    return rates;
  }();
  kRates->count(test, cause);
}

}  // namespace rankwise::testing
