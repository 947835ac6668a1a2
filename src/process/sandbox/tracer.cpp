#include "process/sandbox/tracer.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <fstream>

#include "base/descriptor.hpp"
#include "base/host.hpp"
#include "base/proc.hpp"
#include "base/wait_status.hpp"
#include "process/sandbox/call_redirector.hpp"
#include "process/sandbox/sandbox.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

constexpr size_t kScratchBytes = 4 * PATH_MAX;  // Two paths, each with the private folder in front.

// Stops the caller at each of file_calls(), with the call's index in that table as the message.
void install_filter() {
  constexpr std::uint32_t kNoSuchCall = SECCOMP_RET_ERRNO | ENOSYS;
  std::vector<sock_filter> code;
  const auto load = [&](size_t offset) {
    code.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<std::uint32_t>(offset)));
  };
  const auto answer = [&](std::uint32_t action) { code.push_back(BPF_STMT(BPF_RET | BPF_K, action)); };
  const auto branch = [&](std::uint16_t test, long value, std::uint8_t skip_if_so, std::uint8_t skip_if_not) {
    code.push_back({static_cast<std::uint16_t>(BPF_JMP | test | BPF_K), skip_if_so, skip_if_not,
                    static_cast<std::uint32_t>(value)});
  };
  load(offsetof(seccomp_data, arch));
  branch(BPF_JEQ, kNativeArchitecture, 1, 0);
  answer(kNoSuchCall);
  load(offsetof(seccomp_data, nr));
  branch(BPF_JGT, kNewestCall, 0, 1);
  answer(kNoSuchCall);
  for (const long number : kWithheldCalls) {
    branch(BPF_JEQ, number, 0, 1);
    answer(kNoSuchCall);
  }
  std::uint32_t index = 0;
  for (const FileCall& call : file_calls()) {
    // The C library's fstat is one of these with AT_EMPTY_PATH.
    const bool may_be_fstat = call.number == SYS_newfstatat || call.number == SYS_statx;
    branch(BPF_JEQ, call.number, 0, may_be_fstat ? 4 : 1);
    if (may_be_fstat) {
      load(offsetof(seccomp_data, args) + (call.flags * sizeof(std::uint64_t)));
      branch(BPF_JSET, AT_EMPTY_PATH, 0, 1);
      answer(SECCOMP_RET_ALLOW);
    }
    answer(SECCOMP_RET_TRACE | index++);
  }
  answer(SECCOMP_RET_ALLOW);
  const sock_fprog program{static_cast<unsigned short>(code.size()), code.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    base::throw_errno("this system does not allow a seccomp filter");
  }
}

class Tracer {
 public:
  explicit Tracer(CallRedirector redirector) : redirector_(std::move(redirector)) {}

  /// Returns the wait status of `child`.
  int serve(pid_t child) {
    while (true) {
      int status = 0;
      const pid_t thread = waitpid(-1, &status, __WALL);
      if (thread < 0 && errno != EINTR) {
        base::throw_errno("cannot wait for the program");
      }
      if (thread > 0 && WIFSTOPPED(status)) {
        resume(thread, status);
      } else if (thread == child) {
        return status;
      } else {
        threads_.erase(thread);
        redirector_.forget(thread);
      }
    }
  }

 private:
  struct Thread {
    std::uint64_t scratch = 0;  ///< The address for rewritten arguments. A goroutine's stack has no room for them.
    /// The registers from before a changed call. Compiled code relies on getting its arguments back.
    std::optional<Registers> saved;
    std::optional<std::int64_t> result;
    bool is_mapping_scratch = false;
  };

  static unsigned long message_of(pid_t thread) {
    unsigned long message = 0;
    ptrace(PTRACE_GETEVENTMSG, thread, nullptr, &message);
    return message;
  }

  void resume(pid_t thread, int status) {
    constexpr int kCallReturned = SIGTRAP | 0x80;
    const int event = status >> 16;
    std::intptr_t signal = 0;
    if (event == PTRACE_EVENT_SECCOMP) {
      begin_call(file_calls()[message_of(thread) % file_calls().size()], Registers(thread));
    } else if (event == PTRACE_EVENT_EXEC) {
      threads_.erase(static_cast<pid_t>(message_of(thread)));
      threads_.erase(thread);
    } else if (event == PTRACE_EVENT_STOP && WSTOPSIG(status) != SIGTRAP) {
      ptrace(PTRACE_LISTEN, thread, nullptr, nullptr);  // The thread stays stopped until SIGCONT.
      return;
    } else if (WSTOPSIG(status) == kCallReturned) {
      end_call(threads_[thread], Registers(thread).result());
    } else if (event == 0) {
      signal = WSTOPSIG(status);
    }
    ptrace(threads_[thread].saved ? PTRACE_SYSCALL : PTRACE_CONT, thread, nullptr, signal);
  }

  void begin_call(const FileCall& call, Registers registers) {
    CallChange change = redirector_.redirect(call, registers);
    if (change.result && !change.number) {
      registers.skip_call(*change.result);
      return;
    }
    if (change.buffers.empty() && change.numbers.empty()) {
      return;
    }
    Thread& state = threads_[registers.thread()];
    state.is_mapping_scratch = !change.buffers.empty() && state.scratch == 0;
    if (state.is_mapping_scratch) {
      change = {.number = SYS_mmap,
                .numbers = {{0, 0},
                            {1, kScratchBytes},
                            {2, PROT_READ | PROT_WRITE},
                            {3, MAP_PRIVATE | MAP_ANONYMOUS},
                            {4, -1},
                            {5, 0}}};
    }
    std::string bytes;
    for (const auto& [position, buffer] : change.buffers) {
      change.numbers[position] = state.scratch + bytes.size();
      bytes += buffer;
    }
    if (bytes.size() > kScratchBytes || !write_memory(registers.thread(), state.scratch, bytes)) {
      registers.skip_call(bytes.size() > kScratchBytes ? -ENAMETOOLONG : -EFAULT);
      return;
    }
    state.saved = registers;
    state.result = change.result;
    for (const auto& [position, value] : change.numbers) {
      registers.set_argument(position, value);
    }
    registers.make_call(change.number);
  }

  static void end_call(Thread& state, std::int64_t result) {
    std::optional<Registers> saved = std::exchange(state.saved, std::nullopt);
    if (saved && state.is_mapping_scratch && result > 0) {
      state.scratch = result;
      saved->repeat_call();
    } else if (saved) {
      saved->return_from_call(result < 0 ? result : state.result.value_or(result));
    }
  }

  CallRedirector redirector_;
  std::map<pid_t, Thread> threads_;
};

pid_t traced_child = 0;

[[noreturn]] void trace(CallRedirector redirector, const RedirectPlan& plan, pid_t child) noexcept {
  // The program's descriptors must close when the program does.
  std::ranges::for_each(base::open_descriptors(), close);
  // If the caller was to die with its parent, SIGRTMIN kills the child instead, so that the tracer can clean up.
  traced_child = child;
  std::signal(SIGRTMIN, [](int) { kill(traced_child, SIGKILL); });
  sigset_t blocked;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGRTMIN);
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
  if (int signal = 0; prctl(PR_GET_PDEATHSIG, &signal) == 0 && signal != 0) {
    prctl(PR_SET_PDEATHSIG, SIGRTMIN);
  }
  int status = SIGKILL;
  try {
    status = Tracer(std::move(redirector)).serve(child);
  } catch (const std::exception&) {
    kill(child, SIGKILL);
  }
  remove_shared_memory(plan.private_dir, plan.owner);
  base::end_like(status);
}

}  // namespace

void redirect_writes(const RedirectPlan& plan) {
  CallRedirector redirector(plan);
  base::Channel ready = base::make_pipe();
  const auto on_child_exit = std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = base::fork_child();
  if (child == 0) {
    std::signal(SIGCHLD, on_child_exit);
    ready.child.reset();
    if (base::read_some(ready.parent.get()).empty()) {
      _exit(1);
    }
    install_filter();
    // LeakSanitizer needs to trace its own process, which fails under this tracer.
    const std::string options = base::variable("ASAN_OPTIONS");
    setenv("ASAN_OPTIONS", (options + (options.empty() ? "" : ":") + "detect_leaks=0").c_str(), 1);
    return;
  }
  constexpr std::intptr_t kOptions = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEFORK |
                                     PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL;
  if (ptrace(PTRACE_SEIZE, child, nullptr, kOptions) != 0) {
    base::throw_errno("this system does not allow ptrace, or a debugger is attached");
  }
  base::write_all(ready.child.get(), "!", "cannot start the program");
  trace(std::move(redirector), plan, child);
}

void end_traced_or_kill(pid_t process) {
  const bool is_tracer =
      base::executable_of(process) == base::executable_of(getpid()) && base::status_of(process).handles(SIGRTMIN);
  kill(process, is_tracer ? SIGRTMIN : SIGKILL);
}

std::optional<std::string> why_no_tracer(const fs::path& folder) {
  fs::create_directories(folder / "real");
  const fs::path file = fs::canonical(folder) / "real" / "trial";
  std::optional<std::string> reason = failure_in_child([&] {
    redirect_writes({.private_dir = file.parent_path().parent_path(), .places = {{file.parent_path(), true}}});
    if (!(std::ofstream(file) << "trial" << std::flush) || fs::is_empty(file.parent_path())) {
      throw base::Error("a redirected write could not be read back");
    }
  });
  if (!reason && fs::exists(file)) {
    reason = "a trial write was not redirected";
  }
  remove_tree(folder);
  return reason;
}

}  // namespace rankwise::process
