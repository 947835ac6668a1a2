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
    Tally& tally = tallies_[test];
    ++tally.runs;
    if (!cause.empty()) {
      ++tally.failures;
      ++tally.causes[cause];
    }
    // GoogleTest's XML holds the last run alone.
    if (tally.runs > 1) {
      ::testing::Test::RecordProperty("rankwise_runs", tally.runs);
      ::testing::Test::RecordProperty("rankwise_failures", tally.failures);
      ::testing::Test::RecordProperty("rankwise_flaky", tally.is_flaky() ? "true" : "false");
    }
  }

 private:
  struct Tally {
    [[nodiscard]] bool is_flaky() const { return failures > 0 && failures < runs; }

    int runs = 0;
    int failures = 0;
    std::map<std::string, int> causes;
  };

  void OnTestProgramEnd(const ::testing::UnitTest& /*tests*/) override {
    for (const auto& [test, tally] : tallies_) {
      if (tally.runs > 1 && tally.failures > 0) {
        fmt::print("{} {}: failed {} of {} runs ({:.3g}%)\n", tally.is_flaky() ? "FLAKY" : "FAILING", test,
                   tally.failures, tally.runs, 100.0 * tally.failures / tally.runs);
        for (const auto& [cause, count] : tally.causes) {
          fmt::print("  {} x {}\n", count, report::one_line(cause));
        }
      }
    }
    std::fflush(stdout);
  }

  std::map<std::string, Tally> tallies_;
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
