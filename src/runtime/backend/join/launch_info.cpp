#include "runtime/backend/join/placement.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <string_view>

#include "base/error.hpp"
#include "base/host.hpp"
#include "process/outer_launcher.hpp"

namespace rankwise::comm {

Placement read_placement() {
  using Way = Placement::Way;
  const std::string engine = base::variable("RANKWISE_ENGINE");
  if (!engine.empty() && engine != "shm" && engine != "mpi") {
    throw base::Error(fmt::format("join: RANKWISE_ENGINE is \"{}\"; a C++ program can use shm or mpi", engine));
  }
  const process::LaunchedAs self = process::launched_as();
  Placement placement{.rank = self.rank, .size = self.world, .job = self.job};
  const std::string size = std::to_string(self.world);

  const bool by_mpi = !base::variable("OMPI_COMM_WORLD_SIZE").empty() || !base::variable("PMI_SIZE").empty();
  const bool by_srun = !base::variable("SLURM_STEP_NUM_TASKS").empty();
  // Scripts under mpirun or srun often set RANK themselves. Only torchrun's ranks are not MPI's.
  if (!base::variable("TORCHELASTIC_RUN_ID").empty() || (!by_mpi && !by_srun)) {
    const std::string here = base::variable("LOCAL_WORLD_SIZE");
    if (self.world > 1 && (engine == "mpi" || (!here.empty() && here != size))) {
      throw base::Error(fmt::format(
          "join: {}; start the {} ranks with mpirun or srun, or make a backend yourself and pass it to "
          "rankwise::ordered",
          engine == "mpi" ? "RANKWISE_ENGINE is mpi, and MPI did not start this job"
                          : fmt::format("only {} ranks are on this host, and MPI did not start this job", here),
          size));
    }
    if (self.world > 1 && base::variable("MASTER_PORT").empty()) {
      throw base::Error("join: RANK and WORLD_SIZE are set, but not MASTER_PORT, which tells this job from others");
    }
    placement.job += fmt::format(" {} {}", base::variable("MASTER_PORT"), base::variable("TORCHELASTIC_RESTART_COUNT"));
    placement.way = engine == "mpi" ? Way::kOnlyMpi : Way::kSharedMemory;
    return placement;
  }
  const bool one_host =
      by_mpi ? base::variable("OMPI_COMM_WORLD_LOCAL_SIZE") == size : base::variable("SLURM_STEP_NUM_NODES") == "1";
  if (engine == "mpi") {
    placement.way = Way::kOnlyMpi;
  } else if (self.job.empty() || (!one_host && engine != "shm")) {
    placement.way = Way::kAskMpi;
  }
  return placement;
}

}  // namespace rankwise::comm
