#include <fmt/ranges.h>

#include <map>

#include "base/error.hpp"
#include "base/host.hpp"
#include "process/outer_launcher.hpp"
#include "runtime/backend/backend.hpp"
#include "runtime/backend/backend_transport.hpp"
#include "runtime/backend/join/mpi.hpp"
#include "runtime/backend/shm/segment_exchange.hpp"

namespace rankwise {

using namespace runtime;

namespace {

/// How `join` finds the other ranks, according to the launcher's environment variables.
struct LaunchInfo {
  enum class Discovery : std::uint8_t {
    kSharedMemory,
    kAskMpi,  ///< MPI tells the ranks' hosts, and carries the traffic if there are several.
    kOnlyMpi
  };

  Discovery discovery = Discovery::kSharedMemory;
  int rank = 0;
  int size = 1;
  std::string job{};  ///< The same on all ranks, and unique among the jobs starting on this host.
};

/// Throws base::Error for an environment that cannot work.
LaunchInfo read_launch_info() {
  using Discovery = LaunchInfo::Discovery;
  const std::string engine = base::variable("RANKWISE_ENGINE");
  if (!engine.empty() && engine != "shm" && engine != "mpi") {
    throw base::Error(fmt::format("join: RANKWISE_ENGINE is \"{}\"; a C++ program can use shm or mpi", engine));
  }
  const process::LaunchedAs self = process::launched_in_known_world();
  LaunchInfo launch{.rank = self.rank, .size = self.world, .job = self.job};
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
    launch.job += fmt::format(" {} {}", base::variable("MASTER_PORT"), base::variable("TORCHELASTIC_RESTART_COUNT"));
    launch.discovery = engine == "mpi" ? Discovery::kOnlyMpi : Discovery::kSharedMemory;
    return launch;
  }
  const bool one_host =
      by_mpi ? base::variable("OMPI_COMM_WORLD_LOCAL_SIZE") == size : base::variable("SLURM_STEP_NUM_NODES") == "1";
  if (engine == "mpi") {
    launch.discovery = Discovery::kOnlyMpi;
  } else if (self.job.empty() || (!one_host && engine != "shm")) {
    launch.discovery = Discovery::kAskMpi;
  }
  return launch;
}

/// What is needed to create a group and its subgroups.
struct GroupSpec {
  Members members{};
  std::string name{};
  std::vector<std::string> hosts{};  ///< One for each rank. Empty if all traffic must use MPI.
  c10::intrusive_ptr<MpiBackend> mpi{};

  [[nodiscard]] bool on_one_host() const { return std::set(hosts.begin(), hosts.end()).size() == 1; }

  [[nodiscard]] std::shared_ptr<Engine> engine(Timeout timeout) const {
    return on_one_host() ? make_shm_engine(name, members, timeout) : make_transport_engine({mpi, members});
  }
};

class JoinedBackend final : public Backend {
 public:
  JoinedBackend(GroupSpec spec, Timeout timeout) : Backend(spec.engine(timeout), timeout), spec_(std::move(spec)) {}

  GroupSpec select(const std::vector<int>& ranks, int own) {
    std::unique_lock lock(mutex_);
    GroupSpec selected{.members = {own}, .name = fmt::format("{} {} {}", spec_.name, ranks, ++selections_[ranks])};
    lock.unlock();
    for (const int rank : ranks) {
      selected.members.in_job.push_back(spec_.members.in_job[rank]);
      if (!spec_.hosts.empty()) {
        selected.hosts.push_back(spec_.hosts[rank]);
      }
    }
    if (!selected.on_one_host()) {
      selected.mpi = spec_.mpi->select(ranks);
    }
    return selected;
  }

 private:
  GroupSpec spec_;
  std::mutex mutex_;
  std::map<std::vector<int>, int> selections_;
};

GroupSpec whole_job() {
  const LaunchInfo launch = read_launch_info();
  if (launch.discovery == LaunchInfo::Discovery::kSharedMemory) {
    static std::atomic<int> joins{0};
    return {.members = Members::all(launch.rank, launch.size),
            .name = fmt::format("{} {}", launch.job, ++joins),
            .hosts = std::vector<std::string>(launch.size)};
  }
  GroupSpec spec{.mpi = mpi_world()};
  if (spec.mpi->getSize() != launch.size) {
    throw base::Error(
        fmt::format("join: the launcher has started {} ranks, and MPI sees {}; under srun, try --mpi=pmix", launch.size,
                    spec.mpi->getSize()));
  }
  spec.members = Members::all(spec.mpi->getRank(), launch.size);
  if (launch.discovery == LaunchInfo::Discovery::kAskMpi) {
    spec.name = spec.mpi->all_gather_text(unique_name()).front();
    spec.hosts = spec.mpi->all_gather_text(host_identity());
  }
  return spec;
}

template <typename Find>
Group make_group(const Find& make_spec, Timeout timeout) {
  try {
    return c10::make_intrusive<JoinedBackend>(make_spec(), timeout);
  } catch (...) {
    std::rethrow_exception(as_backend_error(std::current_exception()));
  }
}

}  // namespace

Group join(std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(timeout > Timeout::zero(), "join: the timeout must be positive, got ", timeout.count(), " ms");
  return make_group(whole_job, timeout);
}

Group subgroup(const Group& parent, const std::vector<int>& ranks) {
  auto* joined = dynamic_cast<JoinedBackend*>(parent.get());
  TORCH_CHECK_VALUE(joined != nullptr,
                    "subgroup: the parent must come from join or subgroup; for another backend, make the subgroup with "
                    "that backend and pass it to rankwise::ordered");
  const std::set<int> distinct(ranks.begin(), ranks.end());
  TORCH_CHECK_VALUE(
      !ranks.empty() && distinct.size() == ranks.size() && *distinct.begin() >= 0 &&
          *distinct.rbegin() < parent->getSize(),
      fmt::format("subgroup: expected distinct ranks from 0 to {}, got {}", parent->getSize() - 1, ranks));
  const auto own = std::ranges::find(ranks, parent->getRank());
  if (own == ranks.end()) {
    return nullptr;
  }
  return make_group([&] { return joined->select(ranks, static_cast<int>(own - ranks.begin())); }, joined->timeout());
}

}  // namespace rankwise
