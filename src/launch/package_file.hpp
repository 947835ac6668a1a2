#pragma once

#include <filesystem>

namespace rankwise {

/// Finds a file of the Python package that was installed with this program. Throws Error if it is missing.
std::filesystem::path package_file(const std::filesystem::path& relative);

}  // namespace rankwise
