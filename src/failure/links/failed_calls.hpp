#pragma once

#include <set>
#include <vector>

#include "failure/links/case_results.hpp"
#include "report/report.hpp"

namespace rankwise::failure {

/// The trials' calls that raised an error, hung, or killed a rank.
struct FailedCalls {
  std::vector<report::Finding> findings{};
  std::set<TrialCase> lacking{};  ///< Cases refused on every link and for every root. That is no failure.
  std::set<Link> failed_links{};
};

/// `of_job` are the launcher's findings on ranks that died or hung. They are returned with the trial named.
FailedCalls judge_failed_calls(const AllResults& results, std::vector<report::Finding> of_job);

}  // namespace rankwise::failure
