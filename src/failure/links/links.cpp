#include "failure/links/links.hpp"

#include <sys/wait.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "failure/evidence/exit_status.hpp"
#include "failure/links/analysis.hpp"
#include "failure/run/run.hpp"
#include "process/child.hpp"
#include "process/interrupt.hpp"
#include "process/outer_launcher.hpp"
#include "process/workspace.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;

// The backend's timeout expires first, then the launcher's (this multiple of it), and last each rank's own deadline.
constexpr double kLauncherTimeoutFactor = 1.5;

process::LaunchedAs find_place_in_job() {
  process::LaunchedAs place = process::launched_in_known_world();
  if (std::getenv("MASTER_ADDR") == nullptr || std::getenv("MASTER_PORT") == nullptr) {
    throw base::Error(
        place.world == 1
            ? "give the number of ranks, as in: rankwise links -n 4; or start it on each rank with torchrun"
            : "set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, so that the ranks can meet");
  }
  // The rank's Python program reads only torchrun's variables.
  ::setenv("RANK", std::to_string(place.rank).c_str(), 1);
  ::setenv("WORLD_SIZE", std::to_string(place.world).c_str(), 1);
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", "PALS_LOCAL_RANKID"}) {
    if (const char* value = std::getenv(name)) {
      ::setenv("LOCAL_RANK", value, 0);
    }
  }
  return place;
}

}  // namespace

std::optional<report::Report> test_links(const LinksOptions& options, const fs::path& python) {
  const bool launches = options.ranks > 0;
  const process::LaunchedAs place = launches ? process::LaunchedAs{.world = options.ranks} : find_place_in_job();
  const process::Workspace folder({});
  // python/rankwise/_failure/links_rank.py reads these settings.
  const nlohmann::json settings{{"backend", options.backend},
                                {"device", options.device},
                                {"imports", options.imports},
                                {"hang_seconds", options.hang_seconds},
                                {"collect", !launches}};
  std::vector<std::string> program{"-m", "rankwise._failure.links_rank",
                                   settings.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace),
                                   folder.path()};
  std::vector<report::Finding> of_job;
  if (launches) {
    of_job = run_job({.program = program,
                      .ranks = options.ranks,
                      .hang_seconds = kLauncherTimeoutFactor * options.hang_seconds,
                      .python = python,
                      .output = STDERR_FILENO})
                 .findings;
  } else {
    program.insert(program.begin(), python);
    // A rank that exits may only have lost the store through another rank's failure.
    if (const int status = process::run_child(program, STDERR_FILENO); status != 0) {
      of_job = {exit_finding(place.rank, status, WIFSIGNALED(status))};
    }
  }
  if (std::ifstream usage(folder.path() / "usage"); usage) {
    throw base::Error(std::string(std::istreambuf_iterator<char>(usage), {}));
  }
  if (place.rank != 0 && of_job.empty()) {
    return std::nullopt;
  }
  std::vector<RankResults> by_rank;
  by_rank.reserve(place.world);
  for (int rank = 0; rank < place.world; ++rank) {
    by_rank.push_back(read_results(results_path(folder.path(), rank)));
  }
  return analyse_links(std::move(by_rank), std::move(of_job));
}

}  // namespace rankwise::failure
