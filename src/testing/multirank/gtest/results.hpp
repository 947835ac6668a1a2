#pragma once

#include <string>

#include "testing/multirank/gtest/test_run.hpp"

// Passes the ranks' results to GoogleTest in the parent process.
namespace rankwise::testing {

/// Adds the ranks' failures, skips and properties to the current test. The first point of failure comes first, equal
/// failures are grouped, and those that only follow from another rank's failure are left out.
void report_results(const TestRun& run);

/// Skips the current test, as a GTEST_SKIP at its definition would.
void skip_test(const std::string& reason);

}  // namespace rankwise::testing
