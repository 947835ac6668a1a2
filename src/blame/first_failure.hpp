#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/job.hpp"

namespace rankwise {

struct Failure {
  std::string cause{};                   ///< exception, signal, exit, hang or unknown.
  std::vector<int> ranks{};              ///< The culprits, never their victims; empty when unknown.
  std::string summary{};                 ///< One line, such as "killed by SIGSEGV".
  std::string where{};                   ///< The innermost "file:line in function" of a Python traceback, if any.
  std::vector<std::string> log_lines{};  ///< The first culprit's last few lines.
  std::vector<int> victims{};  ///< Ranks that lost a peer, or that the launcher ended because of the culprits.
};

/// Names the first point of failure. Returns nullopt when every rank exited with 0 or the job ended on request.
std::optional<Failure> first_failure(const JobResult& result);

}  // namespace rankwise
