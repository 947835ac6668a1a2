#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <string>

#include "base/descriptor.hpp"

namespace rankwise::failure {

/// Follows the kernel's out-of-memory killer from now on, through the caller's cgroup and the kernel's log.
class MemoryKills {
 public:
  /// `root` holds proc/, sys/ and dev/.
  explicit MemoryKills(const std::filesystem::path& root = "/");

  /// Call it every second or so, to tell a recent kill from an old one. `now` is in seconds.
  void update(double now);

  /// What shows that a process which has just died of a SIGKILL was killed for memory, or nothing. One rise of the
  /// cgroup's counter accounts for one death.
  std::string evidence_for(pid_t pid, double now);

 private:
  [[nodiscard]] std::int64_t read_counter() const;

  std::filesystem::path counter_file_;
  std::int64_t counted_ = 0;
  std::deque<double> rises_;
  base::Descriptor kernel_log_;
  std::map<pid_t, double> logged_;
};

}  // namespace rankwise::failure
