#pragma once

#include <filesystem>

namespace rankwise::cli {

/// The interpreter that Rankwise is installed for. Also lets it find a package that `cmake --install` put in place.
std::filesystem::path find_python();

/// Throws an Error with the command that rebuilds, unless `python` has the PyTorch that Rankwise was built for.
void require_own_torch(const std::filesystem::path& python);

}  // namespace rankwise::cli
