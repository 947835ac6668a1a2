#pragma once

#include <string>
#include <vector>

#include "failure/logs/fact.hpp"
#include "report/report.hpp"

namespace rankwise::failure {

struct LogFile {
  std::string name{};
  int attempt = 0;          ///< Under torchrun's --log-dir.
  bool is_excerpt = false;  ///< Its beginning is missing.
};

/// What went wrong in one test or job. Each of its attempts that failed gives its first failure, and then those that
/// are independent of it. `has_failed` says that a harness has declared it failed, whatever the facts show.
std::vector<report::Finding> findings_in(Facts facts, const std::vector<LogFile>& files, bool has_failed);

}  // namespace rankwise::failure
