#pragma once

#include <string>

#include "testing/multirank/gtest/test_run.hpp"

namespace rankwise::testing {

/// Makes the ranks' failures, skips and properties those of the test that is running. The first point of failure
/// leads, equal failures are folded, and those that only follow from another rank's are left out.
void publish_results(const TestRun& run);

/// Skips the test that is running, as GTEST_SKIP does at its definition.
void skip_test(const std::string& reason);

}  // namespace rankwise::testing
