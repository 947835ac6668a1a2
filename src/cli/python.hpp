#pragma once

#include <filesystem>

// The Python interpreter that the command runs programs with.
namespace rankwise::cli {

/// The interpreter that Rankwise is installed for. After `cmake --install`, also adds the package to PYTHONPATH.
std::filesystem::path find_python();

/// Unless `python` has the PyTorch that Rankwise was built for, throws an Error that says how to rebuild.
void require_own_torch(const std::filesystem::path& python);

}  // namespace rankwise::cli
