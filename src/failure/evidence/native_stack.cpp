#include "failure/evidence/native_stack.hpp"

#ifdef RANKWISE_WITHOUT_LIBDW

namespace rankwise::failure {

NativeStack stack_of(pid_t /*process*/) { return {.error = "Rankwise was built without libdw"}; }

NativeStack stack_at_signal(pid_t process, pid_t /*thread*/) { return stack_of(process); }

}  // namespace rankwise::failure

#else

#include <elfutils/libdwfl.h>
#include <fmt/format.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <future>
#include <memory>

#include "failure/evidence/frames.hpp"

namespace rankwise::failure {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kDeepestFrame = 64;
constexpr auto kLongestStop = std::chrono::milliseconds(200);
constexpr auto kLongestNaming = std::chrono::milliseconds(300);
constexpr Dwarf_Addr kLargestWithLines = Dwarf_Addr{32} << 20;  // A larger library's tables take too long to read.

struct Address {
  Dwarf_Addr pc = 0;
  bool interrupted = false;
};

// Replaces libdw's search for debug information, which may contact a debuginfod server.
int find_no_debuginfo(Dwfl_Module* /*module*/, void** /*data*/, const char* /*name*/, Dwarf_Addr /*base*/,
                      const char* /*file*/, const char* /*link*/, GElf_Word /*crc*/, char** /*found*/) {
  return -1;
}

constexpr Dwfl_Callbacks kLocalFilesOnly{.find_elf = dwfl_linux_proc_find_elf, .find_debuginfo = find_no_debuginfo};

int note_frame(Dwfl_Frame* frame, void* list) {
  auto& addresses = *static_cast<std::vector<Address>*>(list);
  Address address;
  if (!dwfl_frame_pc(frame, &address.pc, &address.interrupted)) {
    return DWARF_CB_ABORT;
  }
  address.pc -= address.interrupted ? 0 : 1;  // A return address may lie past the end of its caller.
  addresses.push_back(address);
  return addresses.size() < kDeepestFrame ? DWARF_CB_OK : DWARF_CB_ABORT;
}

// Unlike libdw's way of attaching, this sends no SIGSTOP and has a time limit. Returns an error for the user, or "".
std::string unwind(Dwfl* session, pid_t thread, std::vector<Address>& addresses) {
  if (ptrace(PTRACE_SEIZE, thread, nullptr, nullptr) != 0) {
    return errno == ESRCH ? "" : "ptrace is forbidden here, or a debugger is attached";
  }
  ptrace(PTRACE_INTERRUPT, thread, nullptr, nullptr);
  int status = 0;
  for (const auto deadline = Clock::now() + kLongestStop; waitpid(thread, &status, WNOHANG | __WALL) == 0;) {
    if (Clock::now() > deadline) {
      return "it is in a system call that cannot be interrupted";
    }
    usleep(200);
  }
  if (WIFSTOPPED(status)) {
    dwfl_getthread_frames(session, thread, note_frame, &addresses);
    const bool stopped_for_signal = status >> 16 == 0;
    ptrace(PTRACE_DETACH, thread, nullptr, std::intptr_t{stopped_for_signal ? WSTOPSIG(status) : 0});
  }
  return "";
}

Frame frame_at(Dwfl* session, const Address& address, bool with_names) {
  Frame frame{.interrupted = address.interrupted};
  Dwfl_Module* module = dwfl_addrmodule(session, address.pc);
  if (module == nullptr) {
    return frame;
  }
  Dwarf_Addr begin = 0;
  Dwarf_Addr end = 0;
  const char* path = dwfl_module_info(module, nullptr, &begin, &end, nullptr, nullptr, nullptr, nullptr);
  frame.library = std::filesystem::path(path).filename();
  if (!with_names) {
    return frame;
  }
  if (const char* symbol = dwfl_module_addrname(module, address.pc)) {
    frame.symbol = symbol;
  }
  const bool has_useful_lines = end - begin < kLargestWithLines && frame.library.find("python") == std::string::npos;
  if (Dwfl_Line* line = has_useful_lines ? dwfl_module_getsrc(module, address.pc) : nullptr) {
    int number = 0;
    if (const char* file = dwfl_lineinfo(line, nullptr, &number, nullptr, nullptr, nullptr)) {
      frame.source = fmt::format("{}:{}", std::filesystem::path(file).filename().string(), number);
    }
  }
  return frame;
}

NativeStack read_stack(pid_t process, pid_t thread, bool is_in_handler) {
  const std::unique_ptr<Dwfl, decltype(&dwfl_end)> session(dwfl_begin(&kLocalFilesOnly), dwfl_end);
  const int failure = session ? dwfl_linux_proc_report(session.get(), process) : -1;
  if (failure != 0 || dwfl_report_end(session.get(), nullptr, nullptr) != 0 ||
      dwfl_linux_proc_attach(session.get(), process, /*assume_ptrace_stopped=*/true) != 0) {
    return {.error = failure == EACCES || failure == EPERM ? "its memory may not be read" : ""};
  }
  std::vector<Address> addresses;
  // ptrace cannot detach from a thread that never stopped, but the exit of the tracing thread releases it.
  std::string error = std::async(std::launch::async, unwind, session.get(), thread, std::ref(addresses)).get();
  std::vector<Frame> frames(addresses.size());
  const auto deadline = Clock::now() + kLongestNaming;
  std::ranges::transform(addresses, frames.begin(), [&](const Address& address) {
    return frame_at(session.get(), address, Clock::now() < deadline);
  });
  return {describe_frames(is_in_handler ? below_signal_handlers(frames) : frames), std::move(error)};
}

}  // namespace

NativeStack stack_of(pid_t process) { return read_stack(process, process, false); }

NativeStack stack_at_signal(pid_t process, pid_t thread) { return read_stack(process, thread, true); }

}  // namespace rankwise::failure

#endif
