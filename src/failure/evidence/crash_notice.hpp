#pragma once

#include <csignal>

// What the launcher and the handler that it preloads into the ranks agree on.
namespace rankwise::failure {

/// Names the pipe to which a crashing thread writes its notice.
inline constexpr const char* kCrashPipeVariable = "RANKWISE_CRASH_PIPE";

/// Tells that thread to go on and die. It is ignored by default, so one that comes late does no harm.
inline constexpr int kReleaseSignal = SIGURG;

struct CrashNotice {
  int process;
  int thread;
  int signal;
};

}  // namespace rankwise::failure
