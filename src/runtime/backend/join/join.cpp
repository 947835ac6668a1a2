#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "base/error.hpp"
#include "rankwise/comm.hpp"
#include "runtime/backend/backend.hpp"
#include "runtime/backend/join/mpi.hpp"
#include "runtime/backend/join/placement.hpp"
#include "runtime/backend/shm/handover.hpp"
#include "runtime/backend/shm_engine.hpp"
#include "runtime/backend/wire_engine.hpp"

namespace rankwise {
namespace {

using comm::Members;
using comm::Timeout;

/// What a group needs to come about, and to have subgroups.
struct Origin {
  Members members{};
  std::string name{};
  std::vector<std::string> hosts{};  ///< One for each rank. Empty if MPI is to carry everything.
  c10::intrusive_ptr<comm::MpiBackend> mpi{};

  [[nodiscard]] bool on_one_host() const { return std::set(hosts.begin(), hosts.end()).size() == 1; }

  [[nodiscard]] std::shared_ptr<comm::Engine> engine(Timeout timeout) const {
    return on_one_host() ? comm::make_shm_engine(name, members, timeout) : comm::make_wire_engine({mpi, members});
  }
};

class Joined final : public comm::Backend {
 public:
  Joined(Origin origin, Timeout timeout) : comm::Backend(origin.engine(timeout), timeout), origin_(std::move(origin)) {}

  Origin select(const std::vector<int>& ranks, int own) {
    std::unique_lock lock(mutex_);
    Origin part{.members = {own}, .name = fmt::format("{} {} {}", origin_.name, ranks, ++selections_[ranks])};
    lock.unlock();
    for (const int rank : ranks) {
      part.members.in_job.push_back(origin_.members.in_job[rank]);
      if (!origin_.hosts.empty()) {
        part.hosts.push_back(origin_.hosts[rank]);
      }
    }
    if (!part.on_one_host()) {
      part.mpi = origin_.mpi->select(ranks);
    }
    return part;
  }

 private:
  Origin origin_;
  std::mutex mutex_;
  std::map<std::vector<int>, int> selections_;
};

Origin whole_job() {
  const comm::Placement placement = comm::read_placement();
  if (placement.way == comm::Placement::Way::kSharedMemory) {
    static std::atomic<int> joins{0};
    return {.members = Members::all(placement.rank, placement.size),
            .name = fmt::format("{} {}", placement.job, ++joins),
            .hosts = std::vector<std::string>(placement.size)};
  }
  Origin origin{.mpi = comm::mpi_world()};
  if (origin.mpi->getSize() != placement.size) {
    throw base::Error(
        fmt::format("join: the launcher has started {} ranks, and MPI sees {}; under srun, try --mpi=pmix",
                    placement.size, origin.mpi->getSize()));
  }
  origin.members = Members::all(origin.mpi->getRank(), placement.size);
  if (placement.way == comm::Placement::Way::kAskMpi) {
    origin.name = origin.mpi->all_gather_text(shm::unique_name()).front();
    origin.hosts = origin.mpi->all_gather_text(shm::host_identity());
  }
  return origin;
}

template <typename Find>
Group make_group(const Find& find_origin, Timeout timeout) {
  try {
    return c10::make_intrusive<Joined>(find_origin(), timeout);
  } catch (...) {
    std::rethrow_exception(comm::as_backend_error(std::current_exception()));
  }
}

}  // namespace

Group join(std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(timeout > Timeout::zero(), "join: the timeout must be positive, got ", timeout.count(), " ms");
  return make_group(whole_job, timeout);
}

Group subgroup(const Group& parent, const std::vector<int>& ranks) {
  auto* joined = dynamic_cast<Joined*>(parent.get());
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
