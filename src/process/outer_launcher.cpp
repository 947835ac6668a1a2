#include "process/outer_launcher.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/integers.hpp"

namespace rankwise::process {
namespace {

struct RankVariables {
  const char* rank;
  const char* world;
};

// As LAUNCHERS in failure_log.py. PALS and PMIx give no size, so job scripts export one.
constexpr std::array kLaunchers{
    RankVariables{"RANK", "WORLD_SIZE"},        RankVariables{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    RankVariables{"PMI_RANK", "PMI_SIZE"},      RankVariables{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    RankVariables{"PALS_RANKID", "WORLD_SIZE"}, RankVariables{"PMIX_RANK", "WORLD_SIZE"}};

std::optional<int> number_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? std::nullopt : std::optional(base::leading_integer(value));
}

// A launcher's own size comes before WORLD_SIZE, which may count the ranks that this process is to start.
std::pair<int, int> rank_and_world() {
  for (const auto& [rank, world] : kLaunchers) {
    if (number_in(rank) && number_in(world)) {
      return {number_in(rank).value_or(0), number_in(world).value_or(1)};
    }
  }
  if (const auto rank = number_in("PALS_RANKID") ? number_in("PALS_RANKID") : number_in("PMIX_RANK")) {
    return {*rank, 0};
  }
  const auto first =
      std::ranges::find_if(kLaunchers, [](const RankVariables& each) { return number_in(each.rank).has_value(); });
  return {first == kLaunchers.end() ? 0 : number_in(first->rank).value_or(0), number_in("WORLD_SIZE").value_or(1)};
}

std::string job_name() {
  // Under torchrun each host may be a Slurm step of its own.
  const auto names = std::getenv("TORCHELASTIC_RUN_ID") != nullptr
                         ? std::array{"TORCHELASTIC_RUN_ID", "MASTER_PORT", "", ""}
                         : std::array{"SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PALS_APID"};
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
  const auto [rank, world] = rank_and_world();
  LaunchedAs self{.rank = rank, .world = world, .job = job_name(), .host = base::host_name()};
  const bool is_size_unknown = world == 0 && std::getenv("WORLD_SIZE") == nullptr;
  if (rank < 0 || (rank >= world && !is_size_unknown)) {
    throw base::Error(fmt::format("the environment makes this rank {} of {}; set RANK and WORLD_SIZE together",
                                  self.rank, self.world));
  }
  return self;
}

LaunchedAs launched_in_known_world() {
  LaunchedAs self = launched_as();
  if (self.world == 0) {
    throw base::Error("the launcher gives each rank its number but not their count; export WORLD_SIZE");
  }
  return self;
}

}  // namespace rankwise::process
