#include "process/outer_launcher.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/integers.hpp"

namespace rankwise::process {
namespace {

int number_from(std::initializer_list<const char*> variables, int otherwise) {
  for (const char* variable : variables) {
    if (const char* value = std::getenv(variable)) {
      return base::leading_integer(value);
    }
  }
  return otherwise;
}

std::string job_name() {
  // Under torchrun each host may be a Slurm step of its own.
  const auto names = std::getenv("TORCHELASTIC_RUN_ID") != nullptr
                         ? std::array{"TORCHELASTIC_RUN_ID", "MASTER_PORT", ""}
                         : std::array{"SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"};
  std::string job;
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) {
      job += fmt::format("{}{}={}", job.empty() ? "" : " ", name, value);
    }
  }
  return job;
}

}  // namespace

LaunchedAs launched_as() {
  LaunchedAs self{.rank = number_from({"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}, 0),
                  .world = number_from({"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}, 1),
                  .job = job_name(),
                  .host = base::host_name()};
  if (self.rank < 0 || self.rank >= self.world) {
    throw base::Error(fmt::format("the environment makes this rank {} of {}; set RANK and WORLD_SIZE together",
                                  self.rank, self.world));
  }
  return self;
}

}  // namespace rankwise::process
