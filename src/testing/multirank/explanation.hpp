#pragma once

#include <filesystem>
#include <string>

#include "report/report.hpp"

// The conclusion of `pytest --rankwise-explain` on a failed test.
namespace rankwise::testing {

struct Explanation {
  std::string kind;  ///< "rounding", "operator", "collective", "race", "crash" or "unexplained".
  report::Report report;
};

/// `notes` has a line of JSON for each failed comparison and each failure that a rank's launcher named, in the test's
/// two runs. `rerun` is the JSON report of the second, under `rankwise ops --watch`. Either file may be missing.
Explanation explain_test(const std::filesystem::path& notes, const std::filesystem::path& rerun);

}  // namespace rankwise::testing
