#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// The events that each rank of a RANKWISE_TEST appends to a file as they happen, for the parent process to read.
namespace rankwise::testing {

/// Variables in a rank's environment: the folder of the event files, and the full name of the test to run.
inline constexpr const char* kTestFolderVariable = "RANKWISE_TEST_FOLDER";
inline constexpr const char* kTestNameVariable = "RANKWISE_TEST_NAME";

/// The exit status of a rank that skipped. A nonzero status ends the job, whose other ranks may be waiting for this
/// one.
inline constexpr int kSkippedStatus = 77;

struct TestEvent {
  enum class Kind : std::uint8_t { kStart, kFailure, kSkip, kProperty, kEnd };

  Kind kind = Kind::kStart;
  std::string place{};  ///< A source file, which is empty for an exception, or a property's key.
  int line = -1;
  std::string text{};
  double time = 0;  ///< Unix seconds. append_test_event sets it.
};

using TestEvents = std::vector<TestEvent>;

std::filesystem::path test_events_file(const std::filesystem::path& folder, int rank);

/// Throws Error if the event cannot be written.
void append_test_event(const std::filesystem::path& folder, int rank, const TestEvent& event);

/// The complete events so far. Empty for a rank that has not started.
TestEvents read_test_events(const std::filesystem::path& folder, int rank);

/// The first event of that kind, or null.
const TestEvent* find_event(const TestEvents& events, TestEvent::Kind kind);

}  // namespace rankwise::testing
