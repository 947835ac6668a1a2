#pragma once

#include <string>

namespace rankwise::testing {

/// Counts one run of the current test. `cause` is that of its failure, or empty if it passed. From the second run on,
/// the test gets its counts as properties, and the program ends by printing the failure rate of each test that failed.
void count_run(const std::string& test, const std::string& cause);

}  // namespace rankwise::testing
