#pragma once

#include <string>
#include <string_view>
#include <vector>

// The list of disabled tests, which pytest and GoogleTest suites share.
namespace rankwise::testing {

struct DisabledEntry {
  std::string id{};
  std::string reason{};
  int line = 0;
};

/// Reads lines of the form "ID  # REASON", skipping blank lines and those that begin with "#". Throws an Error that
/// names the line of an entry with no reason.
std::vector<DisabledEntry> read_disabled_list(const std::string& file);

/// An entry covers the test that it names, that test with any parameters, and all tests of a class, a file or a folder.
bool covers(const DisabledEntry& entry, std::string_view test);

/// The most specific entry that covers the test, or null.
const DisabledEntry* find_disabled(const std::vector<DisabledEntry>& entries, std::string_view test);

}  // namespace rankwise::testing
