#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "failure/collectives/call_log.hpp"

// Logs every c10d call of this process, on the program's own backend.
//
// Threads: a call begins on whichever thread makes it, and ends on the one that waits for it or on the backend's. No
// lock of this layer is held while the Interpreter is asked or a tensor is released, since both may need the GIL.
namespace rankwise::failure {

/// Where the calling thread is in the program. The fields are those of Call.
struct CallSite {
  std::string site;
  std::string handling;
  std::string raised_at;
};

struct Membership {
  CallLogOwner owner;
  CallGroup group;
  std::map<std::string, std::string> backends;  ///< The backend for each device type, such as "gloo" for "cpu".
};

/// What only the program's interpreter knows. Any thread may ask, also while the process exits.
struct Interpreter {
  std::function<CallSite()> call_site;
  /// Looks up a ProcessGroup by its ID. Returns nothing for a group that is not to be watched.
  std::function<std::optional<Membership>(std::int64_t)> membership;
  /// Whether the calling thread is in Tensor.tolist(), which reads a tensor through no operator.
  std::function<bool()> is_listing;
};

/// Watches until the process ends, in forked children too. Calling it again changes the settings for new groups.
void watch_calls(const std::filesystem::path& folder, bool data, Interpreter interpreter);

/// Whether the calling thread runs a backward pass. For an accelerator that is a thread of its own.
bool is_in_backward();

/// The program begins or ends the capture of a graph.
void note_capture(bool is_open);

/// The host has waited for all the streams of an accelerator, and so for every call on it.
void note_device_wait();

/// Between these two calls, which nest, nothing that the calling thread does to a tensor counts as a race.
void pause_race_detection();
void resume_race_detection();

class RaceDetectionPause {
 public:
  RaceDetectionPause() { pause_race_detection(); }
  ~RaceDetectionPause() { resume_race_detection(); }
  RaceDetectionPause(const RaceDetectionPause&) = delete;
  RaceDetectionPause& operator=(const RaceDetectionPause&) = delete;
};

}  // namespace rankwise::failure
