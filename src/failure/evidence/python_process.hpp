#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// What one Python process wrote down. python/rankwise/_failure/failure_log.py is the other end, and docs/formats.md
/// has the files.
struct PythonProcess {
  struct Raised {
    RankError error{};
    std::optional<int> remote_rank{};  ///< The RPC worker that raised it. This process only passed it on.
    bool caught = false;               ///< It is in an except clause that does not end in a raise or an exit.
  };

  struct Exit {
    std::optional<int> status{};
    double time = 0;
    std::vector<std::string> stack{};
  };

  /// The part of the evidence that describes the process at one moment.
  struct Moment {
    std::optional<Raised> raised{};
    std::optional<Raised> raised_in_thread{};
    std::optional<Exit> exit{};
  };

  std::filesystem::path file{};
  std::string cwd{};      ///< With a slash at the end, like the next.
  std::string package{};  ///< Rankwise's own.
  pid_t pid = 0;
  std::string identity{};  ///< Its host's boot, its namespace of pids and its start, since pids are used again.
  int signal = 0;          ///< The one that asks it where it is.
  double started = 0;
  int rank = 0;         ///< The launcher's, or for a process that a rank started, that of its process group.
  bool nested = false;  ///< Another Python process of the job started it.
  int group_rank = 0;
  int group_world = 0;  ///< Zero until it has joined a process group or RPC.

  Moment at_end{};
  std::optional<Moment> when_asked{};  ///< What it did afterwards was the launcher's doing.
  bool polls = false;                  ///< Just before that, it slept and woke in turns.
  std::vector<std::string> stack{};    ///< At the last signal that was not fatal.
  int fatal_signal = 0;
  std::vector<std::string> fatal_stack{};
};

/// In the order in which they started. Throws an Error that names a damaged file.
std::vector<PythonProcess> read_python_processes(const std::vector<std::filesystem::path>& folders);

/// Without Rankwise's frames, and with paths below the process's folder made relative.
std::vector<std::string> shown_frames(const PythonProcess& process, std::vector<std::string> frames);

/// The file to which the process's faulthandler writes.
std::filesystem::path stacks_file(const PythonProcess& process);

/// Adds to the process's file that it is being asked now.
void note_asking(const PythonProcess& process, bool polls);

}  // namespace rankwise::failure
