#pragma once

#include <filesystem>

namespace rankwise::process {

/// Where `cmake --install` puts the Python package, below its prefix.
inline constexpr const char* kOwnPackages = "lib/rankwise/python";

/// Finds a file of the Python package that was installed with this program. Throws Error if it is missing.
std::filesystem::path package_file(const std::filesystem::path& relative);

}  // namespace rankwise::process
