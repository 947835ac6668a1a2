#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "process/sandbox/sandbox.hpp"

namespace rankwise::process {

using Environment = std::map<std::string, std::string>;

/// One run of a program on some ranks of this host.
struct Job {
  std::vector<std::string> command{};
  /// 0 starts the command once with no rank variables, for a program that spawns its own ranks.
  int ranks = 1;
  /// Set last, so it overrides both the inherited environment and the rank variables.
  Environment environment{};
  std::optional<SandboxPlan> sandbox{};
  bool merges_output = false;  ///< A rank's standard error goes to the pipe of its standard output.
  /// A folder that the supervisor removes at the job's end, even if the caller has been killed.
  std::filesystem::path temporary{};
  /// When the client has hung up, the ranks have this long to exit before they are killed.
  int exit_seconds = 0;

  [[nodiscard]] int processes() const { return std::max(ranks, 1); }
  [[nodiscard]] int pipes_per_rank() const { return merges_output ? 1 : 2; }
};

}  // namespace rankwise::process
