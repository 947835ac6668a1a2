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

  /// Must be called about once a second, to tell a recent kill from an old one. `now` is in seconds.
  void update(double now);

  /// For a process that has just died of SIGKILL: the evidence that it was killed for memory, or "". One increment of
  /// the cgroup's counter accounts for one death.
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
