#pragma once

#include <string>
#include <vector>

namespace rankwise::failure {

/// One native frame, as unwound.
struct Frame {
  std::string symbol{};  ///< Mangled; empty when unknown.
  std::string library{};
  std::string source{};      ///< "file:line", if the library has line tables.
  bool interrupted = false;  ///< A signal interrupted this frame, or it is the trampoline of a signal handler.
};

/// Drops the frames of the handlers that a fatal signal has passed through.
std::vector<Frame> below_signal_handlers(std::vector<Frame> frames);

/// At most 24 frames as "function (library)", without parameters, start-up code and the Python interpreter's loop.
std::vector<std::string> describe_frames(const std::vector<Frame>& frames);

}  // namespace rankwise::failure
