#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"
#include "testing/multirank/gtest/test_events.hpp"

// The side of a RANKWISE_TEST that starts the ranks, collects their results and passes them to GoogleTest.
namespace rankwise::testing {

struct TestRun {
  report::Report report{};
  std::vector<TestEvents> events{};  ///< By rank, as they were before any rank was ended.
};

/// Executes this program again on `world` ranks, for the one test with that full name. Unlike forks, the ranks inherit
/// no thread pool and no accelerator state from earlier tests. Throws Error if they cannot be started.
TestRun run_test_on_ranks(const std::string& test, int world);

/// A failure's message, without the words that GoogleTest puts around an exception.
std::string message_of(const TestEvent& failure);

/// Adds the ranks' failures, skips and properties to the current test. The first point of failure comes first, equal
/// failures are grouped, and those that only follow from another rank's failure are left out. Repeated runs
/// of `test` are counted towards its failure rate.
void report_results(const std::string& test, const TestRun& run);

/// Skips the current test, as a GTEST_SKIP at its definition would.
void skip_test(const std::string& reason);

}  // namespace rankwise::testing
