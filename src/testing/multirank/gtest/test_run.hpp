#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"
#include "testing/multirank/gtest/test_events.hpp"

namespace rankwise::testing {

struct TestRun {
  report::Report report{};
  std::vector<TestJournal> journals{};  ///< By rank, as they were before any rank was ended.
};

/// Executes this program again on `world` ranks, for the one test of that full name. Unlike forks, they inherit no
/// pool of threads and no accelerator from earlier tests. Throws Error if they cannot be started.
TestRun run_test_on_ranks(const std::string& test, int world);

/// What a failure says, without GoogleTest's words around an exception.
std::string message_of(const TestEvent& failure);

}  // namespace rankwise::testing
