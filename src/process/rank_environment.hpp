#pragma once

#include <string>

#include "process/job.hpp"

namespace rankwise::process {

/// If this is in a job's environment, each rank sees its own GPU alone, as local rank 0.
inline constexpr const char* kVirtualLocalRank = "RANKWISE_VIRTUAL_LOCAL_RANK";

/// The settings through which the ranks of one job find each other.
struct Rendezvous {
  int port = 0;
  std::string run_id{};
};

/// Picks a port that is free now.
Rendezvous plan_rendezvous();

/// Gives the calling process the variables that torchrun would, then the job's own.
void set_rank_environment(const Job& job, const Rendezvous& rendezvous, int rank);

/// Adds to the environment of the calling process.
void set_variables(const Environment& variables);

}  // namespace rankwise::process
