#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "process/job.hpp"

// A rank that mpirun or srun starts may be on another host, or a child of a daemon. Such a rank inherits neither the
// run's variables nor its sandbox, so the launcher is given a wrapper command that sets both up.
namespace rankwise::check {

/// The private subcommand of `rankwise` that is the wrapper.
inline constexpr const char* kLaunchedRankCommand = "_launched-rank";

/// Saves what the ranks of `job` need in the folder of its run, and returns the words to put in front of the program.
std::vector<std::string> prepare_launched_ranks(process::Job job, const std::filesystem::path& run);

/// `words` follow kLaunchedRankCommand. Throws Error, before the program is started, if it cannot be protected.
[[noreturn]] void become_launched_rank(const std::vector<std::string>& words);

}  // namespace rankwise::check
