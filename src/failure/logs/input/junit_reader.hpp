#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "failure/logs/input/byte_stream.hpp"
#include "failure/logs/input/log_reader.hpp"

namespace rankwise::failure {

/// Whether `head` is the beginning of an XML document of test suites.
bool is_junit(std::string_view head);

/// Gives `sink` each test case as an origin of its own, and likewise the output of each suite. Several documents may
/// follow one another. Returns why the reading ended early, or nothing.
std::string read_junit(ByteStream& text, const std::filesystem::path& file, LogSink& sink);

}  // namespace rankwise::failure
