// Preloaded into every process of a job. At a fatal signal it holds the thread until the launcher has read its stack,
// and then lets the same signal take its course. Tracing the ranks all along would lock out gdb and LeakSanitizer.
//
// The handler makes raw system calls, because sanitizers intercept the C library's wrappers.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "failure/evidence/crash_notice.hpp"

namespace rankwise::failure {
namespace {

constexpr timespec kLongestWait{2, 0};

std::array<char, 64> pipe_path;
std::array<char, 65536> spare_stack;  // For a main thread that has overflowed its own.
const struct sigaction kByDefault = {};

void hold_and_die(int number, siginfo_t* info, void* /*context*/) {
  const CrashNotice notice{static_cast<int>(syscall(SYS_getpid)), static_cast<int>(syscall(SYS_gettid)), number};
  if (const auto pipe = syscall(SYS_openat, AT_FDCWD, pipe_path.data(), O_WRONLY | O_NONBLOCK | O_CLOEXEC); pipe >= 0) {
    const std::uint64_t release = std::uint64_t{1} << (kReleaseSignal - 1);
    if (syscall(SYS_write, pipe, &notice, sizeof notice) == sizeof notice) {
      syscall(SYS_rt_sigtimedwait, &release, nullptr, &kLongestWait, sizeof release);
    }
    syscall(SYS_close, pipe);
  }
  // The signal arrives when this handler returns, so a core file shows the registers and the address of the fault.
  sigaction(number, &kByDefault, nullptr);
  if (syscall(SYS_rt_tgsigqueueinfo, notice.process, notice.thread, number, info) != 0) {
    syscall(SYS_tgkill, notice.process, notice.thread, number);
  }
}

[[gnu::constructor]] void install() {
  const char* path = std::getenv(kCrashPipeVariable);
  if (path == nullptr) {
    return;
  }
  std::strncpy(pipe_path.data(), path, pipe_path.size() - 1);
  struct sigaction action = {};
  action.sa_sigaction = hold_and_die;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigfillset(&action.sa_mask);
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP}) {
    struct sigaction present = {};
    if (sigaction(number, nullptr, &present) == 0 && present.sa_handler == SIG_DFL) {
      sigaction(number, &action, nullptr);
    }
  }
  if (stack_t stack{}; sigaltstack(nullptr, &stack) == 0 && (stack.ss_flags & SS_DISABLE) != 0) {
    stack = {.ss_sp = spare_stack.data(), .ss_flags = 0, .ss_size = spare_stack.size()};
    sigaltstack(&stack, nullptr);
  }
}

}  // namespace
}  // namespace rankwise::failure
