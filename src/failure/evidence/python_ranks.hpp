#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "failure/evidence/python_process.hpp"

// Makes running Python ranks write the evidence that python_evidence.hpp reads.
namespace rankwise::failure {

/// The variables that make every Python process of a job keep evidence in `folder`, which must exist. With `watch_data`
/// the evidence also covers the data of calls, and races.
std::map<std::string, std::string> evidence_environment(const std::filesystem::path& folder, bool watch_data);

/// The same variables without PYTHONPATH, for a forked rank, which has loaded Rankwise already and arms itself.
std::map<std::string, std::string> evidence_settings(const std::filesystem::path& folder, bool watch_data);

/// Asks the live Python processes on this host that keep evidence in `folder` to log their stacks and the exception
/// that they are handling. Waits for a fraction of a second, or a second more if the job `is_hung` and several sleep.
void ask_python_ranks(const std::filesystem::path& folder, bool is_hung = false);

/// Whether the process has ended, or is on another host.
bool is_gone(const PythonProcess& process);

}  // namespace rankwise::failure
