#pragma once

#include <filesystem>
#include <vector>

#include "report/report.hpp"

namespace rankwise {

/// Compares two recorded runs. `noise` are recordings of the expected one with --noise. Throws Error for a folder that
/// is no such recording.
Report diff(const std::filesystem::path& expected, const std::filesystem::path& actual,
            const std::vector<std::filesystem::path>& noise, bool exact);

}  // namespace rankwise
