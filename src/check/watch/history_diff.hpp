#pragma once

#include <filesystem>

#include "report/report.hpp"

namespace rankwise::check {

/// The first step and tensor in which the last launches of two evidence folders differ. They must have one layout.
/// Throws Error if a folder has no watched steps.
report::Report diff_histories(const std::filesystem::path& expected, const std::filesystem::path& actual);

}  // namespace rankwise::check
