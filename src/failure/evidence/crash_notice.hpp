#pragma once

#include <csignal>

// The protocol between CrashWatch and the crash handler that it preloads into the ranks.
namespace rankwise::failure {

/// Names the pipe to which a crashing thread writes its notice.
inline constexpr const char* kCrashPipeVariable = "RANKWISE_CRASH_PIPE";

/// Lets the crashing thread die. The signal is ignored by default, so a late one does no harm.
inline constexpr int kReleaseSignal = SIGURG;

struct CrashNotice {
  int process;
  int thread;
  int signal;
};

}  // namespace rankwise::failure
