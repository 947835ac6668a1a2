#pragma once

#include <sys/types.h>

#include <cstdint>
#include <ctime>
#include <map>
#include <string>
#include <vector>

// Readers of /proc. A process that is gone gives the default values, never an error.
namespace rankwise::base {

/// The file `stat` of a process or a thread.
struct ProcStat {
  pid_t id = 0;
  std::string name{};
  char state = 'X';
  pid_t parent = 0;
  clock_t ticks = 0;         ///< Processor time, in user and kernel mode.
  clock_t reaped_ticks = 0;  ///< Processor time of the children that were waited for.
  std::uint64_t start = 0;   ///< The start time, in ticks since the host booted.
};

ProcStat stat_of(pid_t pid);
std::vector<ProcStat> all_processes();
std::vector<ProcStat> threads_of(pid_t pid);

/// The values of a file whose lines are "name: value", such as `status` and those in `fdinfo`.
std::map<std::string, std::string> proc_fields(const std::string& file);

/// The file `status` of a process.
struct ProcStatus {
  pid_t parent = 0;
  bool is_running = false;  ///< The main thread is on a processor, or ready to be.
  bool is_stopped = false;  ///< By a signal or a debugger.
  bool is_dumping_core = false;
  std::int64_t voluntary_switches = 0;  ///< How often the main thread has given up the processor.
  std::int64_t peak_memory = 0;         ///< Resident bytes.
  std::uint64_t handled_signals = 0;

  [[nodiscard]] bool handles(int signal) const { return ((handled_signals >> (signal - 1)) & 1U) != 0; }
};

ProcStatus status_of(pid_t pid);

/// Whether the main thread of the process is in a call of sleep.
bool is_asleep(pid_t pid);

/// The name of the file that the process runs, without its folder.
std::string executable_of(pid_t pid);

/// The descriptors that the calling process has open.
std::vector<int> open_descriptors();

}  // namespace rankwise::base
