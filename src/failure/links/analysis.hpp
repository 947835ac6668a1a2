#pragma once

#include <vector>

#include "failure/links/trials/trial_results.hpp"
#include "report/report.hpp"

namespace rankwise::failure {

/// Makes the report of `rankwise links` from each rank's results. `of_job` are the launcher's findings on ranks that
/// died or hung.
report::Report analyse_links(std::vector<RankResults> by_rank, std::vector<report::Finding> of_job);

}  // namespace rankwise::failure
