#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace rankwise::process {

/// The value of seccomp_data::arch for the calls that Registers understands.
extern const std::uint32_t kNativeArchitecture;

/// The registers of a thread that ptrace has stopped in a system call.
class Registers {
 public:
  explicit Registers(pid_t thread);

  [[nodiscard]] pid_t thread() const { return thread_; }
  [[nodiscard]] std::uint64_t argument(int index) const;
  void set_argument(int index, std::uint64_t value);
  /// The system call's result, once it has returned.
  [[nodiscard]] std::int64_t result() const;

  /// The next four functions write the registers to the thread.
  /// Before the call: make it, as the call `number` if one is given.
  void make_call(std::optional<long> number = std::nullopt);
  /// Before the call: return `result` without making it.
  void skip_call(std::int64_t result);
  /// After the call, on the registers from before it: return `result`.
  void return_from_call(std::int64_t result);
  /// After the call, on the registers from before it: begin it again.
  void repeat_call();

 private:
  void store();

  pid_t thread_;
  user_regs_struct values_{};
};

/// Access to a stopped thread's memory; nullopt or false on failure. `read_text` reads up to a zero byte or PATH_MAX.
std::optional<std::string> read_memory(pid_t thread, std::uint64_t address, size_t size);
std::optional<std::string> read_text(pid_t thread, std::uint64_t address);
bool write_memory(pid_t thread, std::uint64_t address, std::string_view bytes);

}  // namespace rankwise::process
