#pragma once

#include <map>

#include "failure/logs/fact.hpp"

// Builds the status of a job's ranks from the facts in its logs.
namespace rankwise::failure {

struct LoggedStatus {
  JobStatus job{};                       ///< A process whose rank is unknown gets a negative one.
  std::map<int, const Fact*> origins{};  ///< By rank, the fact that best describes its failure.
};

/// `facts` are those of one attempt at a job or a test, in order of appearance. `is_excerpt` says that the log's
/// beginning is missing, so that a rank's silence shows nothing.
LoggedStatus status_from_facts(const Facts& facts, bool is_excerpt);

}  // namespace rankwise::failure
