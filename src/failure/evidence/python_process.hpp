#pragma once

#include <sys/types.h>

#include <filesystem>

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// The failure log of one Python process. python/rankwise/_failure/failure_log.py writes it, and
/// docs/reference/formats.md has the format.
struct PythonProcess {
  struct Raised {
    RankError error{};
    std::optional<int> remote_rank{};  ///< The RPC worker that raised the exception, if this process did not.
    bool caught = false;               ///< The process is in an except clause that neither raises nor exits.
  };

  struct Exit {
    std::optional<int> status{};
    double time = 0;
    std::vector<std::string> stack{};
  };

  /// The part of the evidence that describes the process at one moment.
  struct Snapshot {
    std::optional<Raised> raised{};
    std::optional<Raised> raised_in_thread{};
    std::optional<Exit> exit{};
  };

  std::filesystem::path file{};
  std::string cwd{};      ///< The working directory. Ends with a slash.
  std::string package{};  ///< The folder of Rankwise's package. Ends with a slash.
  pid_t pid = 0;
  std::string identity{};  ///< Boot id, pid namespace and start time, because pids are reused.
  int signal = 0;          ///< The signal that makes the process log its stacks.
  double started = 0;
  int rank = 0;         ///< From the launcher, or for a nested process from its process group.
  bool nested = false;  ///< Another Python process of the job started this one.
  int group_rank = 0;
  int group_world = 0;  ///< Zero until the process has joined a process group or RPC.

  Snapshot at_end{};
  std::optional<Snapshot> when_asked{};  ///< At the stack request. The launcher caused any later events.
  bool polls = false;                    ///< The process slept and woke in turns just before that request.
  std::vector<std::string> stack{};      ///< At the last signal that was not fatal.
  int fatal_signal = 0;
  std::vector<std::string> fatal_stack{};
  std::vector<std::string> native_stack{};  ///< At that signal, if the launcher did not start the process itself.
};

/// The processes in the order in which they started. Throws an Error that names a damaged file.
std::vector<PythonProcess> read_python_processes(const std::vector<std::filesystem::path>& folders);

/// `frames` without Rankwise's own, and with paths below the process's working directory made relative.
std::vector<std::string> shown_frames(const PythonProcess& process, std::vector<std::string> frames);

/// The file to which the process's faulthandler writes.
std::filesystem::path stacks_file(const PythonProcess& process);

/// Notes in the process's log that the launcher is requesting its stacks now.
void log_stack_request(const PythonProcess& process, bool polls);

/// Notes in the process's log that it is dying of `signal`.
void log_crash(const PythonProcess& process, int signal, const std::vector<std::string>& native_stack);

}  // namespace rankwise::failure
