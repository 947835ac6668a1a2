#pragma once

#include <vector>

#include "failure/links/trials/trial_results.hpp"
#include "report/report.hpp"

namespace rankwise::failure::trials {

/// The report on one journal for each rank. `of_job` are the launcher's findings on ranks that died or hung.
report::Report analyse(std::vector<Journal> journals, std::vector<report::Finding> of_job);

}  // namespace rankwise::failure::trials
