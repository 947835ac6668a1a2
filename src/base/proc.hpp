#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace rankwise::process {

/// What /proc tells of one process. All are zero or false for one that is gone.
struct ProcessFacts {
  pid_t parent = 0;
  bool is_running = false;  ///< Its main thread is on a processor, or ready to be.
  bool is_stopped = false;  ///< By a signal or a debugger.
  bool is_dumping_core = false;
  std::int64_t pauses = 0;            ///< How often its main thread has given up the processor.
  std::int64_t peak_memory = 0;       ///< Resident bytes.
  std::uint64_t handled_signals = 0;  ///< Bit N - 1 for signal N.
};

ProcessFacts facts_of(pid_t pid);

/// Whether its main thread is in a call of sleep.
bool is_asleep(pid_t pid);

/// The name of the file that it runs, without the folder.
std::string executable_of(pid_t pid);

/// Whether it is a shell, or a like program that only starts another and waits for it.
bool is_wrapper(pid_t pid);

/// `pid`, and all that it has started through wrappers alone.
std::vector<pid_t> wrapped_processes(pid_t pid, const std::map<pid_t, std::vector<pid_t>>& children);

/// The one of those that does a rank's work: the largest that is not a wrapper of others.
pid_t working_process(pid_t pid, const std::map<pid_t, std::vector<pid_t>>& children);

}  // namespace rankwise::process
