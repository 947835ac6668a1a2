#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"
#include "testing/multirank/gtest/test_events.hpp"

// The side of a RANKWISE_TEST that starts the ranks and collects their results.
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

}  // namespace rankwise::testing
