#pragma once

#include <filesystem>
#include <vector>

#include "report/report.hpp"

/// Reports on logs, or throws Error. The command loads this module on demand, because RE2 brings some forty libraries
/// that would more than double the start-up time of every other subcommand.
extern "C" [[gnu::visibility("default")]] void rankwise_triage_logs(const std::vector<std::filesystem::path>& paths,
                                                                    rankwise::report::Report& report);
