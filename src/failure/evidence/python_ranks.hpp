#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "failure/evidence/python_process.hpp"

// Dealing with live Python ranks, so that they leave the evidence that python_evidence.hpp reads.
namespace rankwise::failure {

/// The variables that make any Python process of a job keep evidence in `folder`, which must exist. With `watch_data`
/// it also covers the data of calls, and races. It starts no process.
std::map<std::string, std::string> evidence_environment(const std::filesystem::path& folder, bool watch_data);

/// Those of them that a forked rank needs, which has Rankwise loaded already and arms itself.
std::map<std::string, std::string> evidence_settings(const std::filesystem::path& folder, bool watch_data);

/// Asks the Python processes on this host that keep evidence in `folder`, and still live, to write down their stacks
/// and the exception that they are handling. Waits a fraction of a second for them at most, and in a job that
/// `is_hung` a second more if several are asleep.
void ask_python_ranks(const std::filesystem::path& folder, bool is_hung = false);

/// Also true of a process on another host.
bool is_gone(const PythonProcess& process);

}  // namespace rankwise::failure
