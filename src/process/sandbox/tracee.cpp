#include "process/sandbox/tracee.hpp"

#include <elf.h>
#include <linux/audit.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#include <array>
#include <climits>

namespace rankwise::process {
namespace {

using Word = unsigned long long;

#if defined(__x86_64__)

constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;

Word& argument_in(user_regs_struct& values, int index) {
  return *std::array{&values.rdi, &values.rsi, &values.rdx, &values.r10, &values.r8, &values.r9}.at(index);
}
Word& result_in(user_regs_struct& values) { return values.rax; }
void set_number(pid_t /*thread*/, user_regs_struct& values, long number) { values.orig_rax = number; }
void step_back(user_regs_struct& values) {
  values.rip -= 2;
  values.rax = values.orig_rax;
}

#elif defined(__aarch64__)

constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;

Word& argument_in(user_regs_struct& values, int index) { return values.regs[index]; }
Word& result_in(user_regs_struct& values) { return values.regs[0]; }
void set_number(pid_t thread, user_regs_struct& /*values*/, long number) {
  int value = static_cast<int>(number);
  iovec where{&value, sizeof value};
  ptrace(PTRACE_SETREGSET, thread, NT_ARM_SYSTEM_CALL, &where);
}
void step_back(user_regs_struct& values) { values.pc -= 4; }

#else
#error "Rankwise runs on x86-64 and AArch64"
#endif

iovec remote(std::uint64_t address, size_t size) {
  return {reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

const std::uint32_t kNativeArchitecture = kArchitecture;

// ptrace fails here only for a thread that has been killed, and such a thread makes no further system call.
Registers::Registers(pid_t thread) : thread_(thread) {
  iovec where{&values_, sizeof values_};
  ptrace(PTRACE_GETREGSET, thread_, NT_PRSTATUS, &where);
}

void Registers::store() {
  iovec where{&values_, sizeof values_};
  ptrace(PTRACE_SETREGSET, thread_, NT_PRSTATUS, &where);
}

std::uint64_t Registers::argument(int index) const {
  user_regs_struct values = values_;
  return argument_in(values, index);
}

void Registers::set_argument(int index, std::uint64_t value) { argument_in(values_, index) = value; }

std::int64_t Registers::result() const {
  user_regs_struct values = values_;
  return static_cast<std::int64_t>(result_in(values));
}

void Registers::make_call(std::optional<long> number) {
  if (number) {
    set_number(thread_, values_, *number);
  }
  store();
}

void Registers::skip_call(std::int64_t result) {
  set_number(thread_, values_, -1);
  return_from_call(result);
}

void Registers::return_from_call(std::int64_t result) {
  result_in(values_) = result;
  store();
}

void Registers::repeat_call() {
  step_back(values_);
  store();
}

std::optional<std::string> read_memory(pid_t thread, std::uint64_t address, size_t size) {
  std::string bytes(size, '\0');
  const iovec here{bytes.data(), size};
  const iovec there = remote(address, size);
  return process_vm_readv(thread, &here, 1, &there, 1, 0) == static_cast<ssize_t>(size) ? std::optional(bytes)
                                                                                        : std::nullopt;
}

std::optional<std::string> read_text(pid_t thread, std::uint64_t address) {
  constexpr size_t kPiece = 256;  // Divides every page size, so no read crosses into an unmapped page.
  std::string text;
  while (text.size() < PATH_MAX) {
    const std::uint64_t next = address + text.size();
    const std::optional<std::string> piece = read_memory(thread, next, kPiece - (next % kPiece));
    if (!piece) {
      break;
    }
    const size_t end = piece->find('\0');
    text += piece->substr(0, end);
    if (end != std::string::npos) {
      return text;
    }
  }
  return std::nullopt;
}

bool write_memory(pid_t thread, std::uint64_t address, std::string_view bytes) {
  const iovec here{const_cast<char*>(bytes.data()), bytes.size()};
  const iovec there = remote(address, bytes.size());
  return process_vm_writev(thread, &here, 1, &there, 1, 0) == static_cast<ssize_t>(bytes.size());
}

}  // namespace rankwise::process
