#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include "failure/evidence/native_stack.hpp"
#include "process/rank_group.hpp"

namespace rankwise::failure {

struct Crash {
  pid_t process = 0;  ///< The rank's process, or the one below its wrappers.
  int signal = 0;
  double time = 0;  ///< Unix seconds.
  NativeStack stack{};
};

/// Catches the native stacks of ranks at a fatal signal, through a handler that is preloaded into them.
class CrashWatch {
 public:
  CrashWatch();

  /// The variables that load the handler into ranks, which either execute a program or are forks of a server. Empty if
  /// the handler cannot be loaded here, or RANKWISE_NO_PRELOAD is 1.
  [[nodiscard]] process::Environment environment(bool are_forks) const;

  /// Readable when `update` has work.
  [[nodiscard]] int descriptor() const { return notices_.get(); }

  /// Reads the stacks of the threads that wait in the handler, and lets them die. The crash of a process that a rank
  /// has started is added to its log in `evidence`, if it has one.
  void update(const std::vector<process::RankProcess>& ranks, const std::filesystem::path& evidence);

  /// The rank's latest crash, or null.
  [[nodiscard]] const Crash* of(int rank) const;

 private:
  base::Descriptor library_;
  base::Descriptor notices_;
  base::Descriptor notices_writer_;  // Held so that the pipe never reads as closed.
  std::map<int, Crash> crashes_;
  double busy_since_ = 0;
};

/// In a rank that a server has forked: loads the handler, if the job has one, for the fatal signals that have no other.
void load_crash_handler();

}  // namespace rankwise::failure
