#pragma once

#include <set>
#include <vector>

#include "links/results.hpp"
#include "report/report.hpp"

namespace rankwise::trials {

/// Calls that did not come to a proper end.
struct Breakdown {
  std::vector<Finding> findings{};
  std::set<Case> lacking{};  ///< Refused whichever ranks took which part, which is no failure.
  std::set<Link> failed_links{};
};

/// `of_job` are the launcher's findings on ranks that died or hung. They come back with the trial named.
Breakdown judge_breakdown(const Results& results, std::vector<Finding> of_job);

}  // namespace rankwise::trials
