#pragma once

#include <vector>

#include "report/report.hpp"
#include "trials/journal.hpp"

namespace rankwise::trials {

/// The report on one journal for each rank. `of_job` are the launcher's findings on ranks that died or hung.
Report analyse(std::vector<Journal> journals, std::vector<Finding> of_job);

}  // namespace rankwise::trials
