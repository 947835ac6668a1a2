#pragma once

#include <filesystem>
#include <string>
#include <vector>

// The user's program as a command line: a Python script, "-m" and a module, or an executable; then its arguments.
namespace rankwise::process {

/// Throws an Error that names the cause if `program` cannot be started.
void require_program(const std::vector<std::string>& program);

/// Whether `program` is a Python script or module.
bool is_python(const std::vector<std::string>& program);

/// The command that runs the Python side in `mode`; see python/rankwise/_launch/main.py.
std::vector<std::string> python_command(const std::filesystem::path& python, const std::string& mode,
                                        const std::vector<std::string>& program);

/// PYTHONPATH with `folder` put first.
std::string python_path_with(const std::filesystem::path& folder);

}  // namespace rankwise::process
