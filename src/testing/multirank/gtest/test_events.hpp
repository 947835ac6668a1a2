#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// What a rank of a GoogleTest test writes down as it happens, for the process that started it.
namespace rankwise::testing {

/// In a rank's environment: the folder of the journals, and the full name of the test to run.
inline constexpr const char* kTestFolderVariable = "RANKWISE_TEST_FOLDER";
inline constexpr const char* kTestNameVariable = "RANKWISE_TEST_NAME";

/// A rank that has skipped exits with this, which ends the job, since other ranks may be waiting for it.
inline constexpr int kSkippedStatus = 77;

struct TestEvent {
  enum class Kind : std::uint8_t { kStart, kFailure, kSkip, kProperty, kEnd };

  Kind kind = Kind::kStart;
  std::string place{};  ///< A source file, which is empty for an exception, or a property's key.
  int line = -1;
  std::string text{};
  double time = 0;  ///< Unix seconds. Set when it is written.
};

using TestJournal = std::vector<TestEvent>;

std::filesystem::path test_journal_file(const std::filesystem::path& folder, int rank);

/// Throws Error if it cannot be written.
void append_test_event(const std::filesystem::path& folder, int rank, const TestEvent& event);

/// Up to the last whole event. Empty for a rank that has not begun.
TestJournal read_test_journal(const std::filesystem::path& folder, int rank);

/// The first of its kind, or null.
const TestEvent* find_event(const TestJournal& journal, TestEvent::Kind kind);

}  // namespace rankwise::testing
