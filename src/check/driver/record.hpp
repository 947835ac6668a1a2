#pragma once

#include "check/trace/settings.hpp"
#include "report/report.hpp"

namespace rankwise::check {

/// Records `program` as the one rank that another launcher started, and reports how it ended. The program inherits this
/// process's streams, with its output sent to standard error if `keep_stdout_free`, and dies with this process.
report::Report record_rank(const std::filesystem::path& python, const std::vector<std::string>& program,
                           RecordSettings settings, bool keep_stdout_free);

/// The command line that records `program` with the user's part of `settings`.
std::vector<std::string> record_command(const RecordSettings& settings, const std::vector<std::string>& program);

}  // namespace rankwise::check
