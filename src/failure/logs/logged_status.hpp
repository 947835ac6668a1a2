#pragma once

#include <map>
#include <string>

#include "failure/blame/rank_status.hpp"
#include "failure/logs/fact.hpp"

namespace rankwise::failure {

struct LogStory {
  JobStatus job{};                       ///< A process whose rank is unknown has a negative one.
  std::map<int, const Fact*> origins{};  ///< By rank, the fact that says most of its failure.
};

/// The story of one attempt at a job or a test, from its facts in order of appearance. `is_excerpt` says that the log's
/// beginning is missing, so that a rank's silence shows nothing.
LogStory tell_story(const Facts& facts, bool is_excerpt);

}  // namespace rankwise::failure
