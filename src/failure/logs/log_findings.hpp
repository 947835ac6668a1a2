#pragma once

#include <string>
#include <vector>

#include "failure/logs/fact.hpp"

// Turns the facts of one test or job into findings.
namespace rankwise::failure {

struct LogFile {
  std::string name{};
  int attempt = 0;          ///< The restart of the job, for a file under torchrun's --log-dir.
  bool is_excerpt = false;  ///< The file's beginning is missing.
};

/// Each failed attempt gives its first failure, and then those that are independent of it. `has_failed` says that a
/// test runner has declared the test failed, whatever the facts show.
std::vector<report::Finding> findings_in(Facts facts, const std::vector<LogFile>& files, bool has_failed);

}  // namespace rankwise::failure
