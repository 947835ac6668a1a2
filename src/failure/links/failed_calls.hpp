#pragma once

#include <set>
#include <vector>

#include "failure/links/results.hpp"
#include "report/report.hpp"

namespace rankwise::failure::trials {

/// Calls that did not come to a proper end.
struct Breakdown {
  std::vector<report::Finding> findings{};
  std::set<Case> lacking{};  ///< Refused whichever ranks took which part, which is no failure.
  std::set<Link> failed_links{};
};

/// `of_job` are the launcher's findings on ranks that died or hung. They come back with the trial named.
Breakdown judge_breakdown(const Results& results, std::vector<report::Finding> of_job);

}  // namespace rankwise::failure::trials
