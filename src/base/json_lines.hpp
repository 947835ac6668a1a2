#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>

namespace rankwise::base {

/// Calls `take` with the JSON value on each line of a file that another process may still be appending to. A last line
/// with no newline is incomplete, and is skipped. An exception from the parser or from `take` becomes an Error that
/// names the file and the line.
void read_json_lines(const std::filesystem::path& file, const std::function<void(const nlohmann::json&)>& take);

}  // namespace rankwise::base
