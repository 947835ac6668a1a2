#pragma once

#include <string>

namespace rankwise::testing {

/// Counts a run of the test that is running, under the cause of its failure, or none if it passed. From the second run
/// on, the test gets its counts as properties, and the program ends with the rates of the tests that failed.
void count_run(const std::string& test, const std::string& cause);

}  // namespace rankwise::testing
