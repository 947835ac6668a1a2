#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise::testing {

struct DisabledEntry {
  std::string id{};
  std::string reason{};
  int line = 0;
};

/// Reads lines of the form "ID  # REASON". Blank lines and those that begin with "#" are passed over. Throws an Error
/// that names the line of an entry with no reason.
std::vector<DisabledEntry> read_disabled_list(const std::filesystem::path& file);

/// The most specific entry that covers the test, or null. An entry covers the test that it names, that test with any
/// parameters, and all tests of a class, a file or a folder.
const DisabledEntry* find_disabled(const std::vector<DisabledEntry>& entries, std::string_view test);

/// Whether this one entry does.
bool covers(const DisabledEntry& entry, std::string_view test);

}  // namespace rankwise::testing
