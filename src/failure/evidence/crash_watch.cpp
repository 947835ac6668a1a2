#include "failure/evidence/crash_watch.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstdlib>

#include "base/clock.hpp"
#include "base/host.hpp"
#include "base/proc.hpp"
#include "failure/evidence/crash_notice.hpp"
#include "failure/evidence/python_process.hpp"
#include "process/process_tree.hpp"

// The library is embedded in this program and served from memory, so it needs no folder that allows execution.
asm(".pushsection .rodata\n"
    "rankwise_crash_handler: .incbin \"" RANKWISE_CRASH_HANDLER
    "\"\n"
    "rankwise_crash_handler_end:\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char rankwise_crash_handler, rankwise_crash_handler_end;  // NOLINT

namespace rankwise::failure {
namespace {

// When many ranks crash together, the first few stacks are enough, and the rest must not delay the report.
constexpr double kUnwindingSeconds = 0.25;
constexpr double kBurstSeconds = 2;
constexpr const char* kCrashLibraryVariable = "RANKWISE_CRASH_LIBRARY";

std::string joined(const std::string& first, const std::string& second) {
  return first + (first.empty() || second.empty() ? "" : ":") + second;
}

std::string path_of(const base::Descriptor& file) { return fmt::format("/proc/{}/fd/{}", getpid(), file.get()); }

// Preloading a library that cannot be mapped would make the loader print an error in every process.
bool can_be_loaded(const std::string& path) {
  const base::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  void* mapping = mmap(nullptr, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, file.get(), 0);
  return mapping != MAP_FAILED && munmap(mapping, 1) == 0;
}

// The rank that `process` is or wraps. The crash of a rank's child, such as a data loader's worker, is left to the
// rank.
std::optional<int> rank_of(pid_t process, const std::vector<process::RankProcess>& ranks) {
  while (true) {
    if (const auto rank = std::ranges::find(ranks, process, &process::RankProcess::pid);
        rank != ranks.end() && !rank->status) {
      return static_cast<int>(rank - ranks.begin());
    }
    process = base::status_of(process).parent;
    if (!process::is_wrapper(process)) {
      return std::nullopt;
    }
  }
}

void log_spawned_crash(const CrashNotice& notice, const std::filesystem::path& evidence) {
  for (const PythonProcess& process : read_python_processes({evidence})) {
    if (process.pid == notice.process && process.native_stack.empty()) {
      log_crash(process, notice.signal, stack_at_signal(notice.process, notice.thread).frames);
    }
  }
}

}  // namespace

CrashWatch::CrashWatch() {
  base::Channel pipe = base::make_pipe();
  notices_ = std::move(pipe.parent);
  notices_writer_ = std::move(pipe.child);
  fcntl(notices_.get(), F_SETFL, O_NONBLOCK);
  if (base::variable("RANKWISE_NO_PRELOAD") == "1") {
    return;
  }
  library_ = base::Descriptor(memfd_create("rankwise-crash-handler", MFD_CLOEXEC));
  const auto size = reinterpret_cast<std::uintptr_t>(&rankwise_crash_handler_end) -
                    reinterpret_cast<std::uintptr_t>(&rankwise_crash_handler);
  if (syscall(SYS_write, library_.get(), &rankwise_crash_handler, size) != static_cast<ssize_t>(size) ||
      !can_be_loaded(path_of(library_))) {
    library_.reset();
  }
}

process::Environment CrashWatch::environment(bool are_forks) const {
  if (!library_) {
    return {};
  }
  if (are_forks) {
    return {{kCrashPipeVariable, path_of(notices_writer_)}, {kCrashLibraryVariable, path_of(library_)}};
  }
  return {{kCrashPipeVariable, path_of(notices_writer_)},
          {"LD_PRELOAD", joined(base::variable("LD_PRELOAD"), path_of(library_))},
          // The library defines no symbol, so it may come before AddressSanitizer's.
          {"ASAN_OPTIONS", joined("verify_asan_link_order=0", base::variable("ASAN_OPTIONS"))}};
}

void load_crash_handler() {
  if (const std::string library = base::variable(kCrashLibraryVariable); !library.empty()) {
    unsetenv(kCrashLibraryVariable);
    dlopen(library.c_str(), RTLD_NOW);
  }
}

void CrashWatch::update(const std::vector<process::RankProcess>& ranks, const std::filesystem::path& evidence) {
  for (CrashNotice notice{}; read(notices_.get(), &notice, sizeof notice) == sizeof notice;) {
    const double now = base::unix_seconds();
    const std::optional<int> rank = rank_of(notice.process, ranks);
    // If several threads of a process crash together, the first one counts.
    if (rank && (of(*rank) == nullptr || of(*rank)->process != notice.process)) {
      busy_since_ = now - busy_since_ > kBurstSeconds ? now : busy_since_;
      Crash& crash = crashes_[*rank] = {notice.process, notice.signal, now};
      if (now - busy_since_ < kUnwindingSeconds) {
        crash.stack = stack_at_signal(notice.process, notice.thread);
      }
    } else if (!rank) {
      log_spawned_crash(notice, evidence);
    }
    syscall(SYS_tgkill, notice.process, notice.thread, kReleaseSignal);
  }
}

const Crash* CrashWatch::of(int rank) const {
  const auto found = crashes_.find(rank);
  return found == crashes_.end() ? nullptr : &found->second;
}

}  // namespace rankwise::failure
