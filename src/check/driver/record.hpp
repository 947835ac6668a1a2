#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "check/driver/settings.hpp"
#include "report/report.hpp"

namespace rankwise::check {

/// Records `program` as the one rank that another launcher started, and reports how it ended. The program keeps this
/// process's input and output, unless `keep_stdout_free`, and does not outlive it.
report::Report record_rank(const std::filesystem::path& python, const std::vector<std::string>& program,
                           RecordSettings settings, bool keep_stdout_free);

}  // namespace rankwise::check
