#include "failure/collectives/call_audit.hpp"

#include <algorithm>
#include <map>

#include "failure/collectives/call_ledger.hpp"
#include "failure/collectives/call_log.hpp"

namespace rankwise::failure {
namespace {

bool carries_tensors(const Call& call) {
  const auto is_tensor = [](const Parcel& parcel) { return parcel.count > 1; };
  return call.group.members.size() > 1 &&
         (std::ranges::any_of(call.sent, is_tensor) || std::ranges::any_of(call.expected, is_tensor));
}

}  // namespace

struct CallAudit::State {
  std::vector<std::filesystem::path> folders;
  std::map<std::filesystem::path, CallReader> readers;
  std::map<std::string, CallLedger> jobs;
  std::string latest;  // The job whose log was found last.
  int world = 0;       // Of that job.
  std::optional<double> last_exchange;
};

CallAudit::CallAudit(std::filesystem::path folder) : CallAudit(std::vector{std::move(folder)}) {}

CallAudit::CallAudit(std::vector<std::filesystem::path> folders) : state_(std::make_unique<State>()) {
  state_->folders = std::move(folders);
}

CallAudit::~CallAudit() = default;

bool CallAudit::poll() {
  std::vector<std::pair<std::filesystem::file_time_type, std::filesystem::path>> fresh;
  std::error_code absent;
  for (const auto& folder : state_->folders) {
    for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
      if (entry.path().extension() == ".calls" && !state_->readers.contains(entry.path())) {
        fresh.emplace_back(entry.last_write_time(), entry.path());
      }
    }
  }
  std::ranges::sort(fresh);
  for (const auto& [time, file] : fresh) {
    const CallLogOwner& owner = state_->readers.emplace(file, CallReader(file)).first->second.owner();
    state_->latest = owner.job;
    state_->world = owner.world;
  }
  bool moved = false;
  for (auto& [file, reader] : state_->readers) {
    CallLedger& ledger = state_->jobs[reader.owner().job];
    const int rank = reader.owner().rank;
    moved |= reader.read([&](Happening&& happening) {
      if (const Call* call = std::get_if<Call>(&happening); call != nullptr && carries_tensors(*call)) {
        state_->last_exchange = std::max(state_->last_exchange.value_or(0), call->time);
      }
      ledger.add(rank, std::move(happening));
    });
    if (reader.has_gap()) {
      ledger.note_gap();
    }
  }
  for (auto& [name, ledger] : state_->jobs) {
    ledger.settle();
  }
  return moved;
}

bool CallAudit::has_fault(report::Cause cause) const {
  return std::ranges::any_of(state_->jobs, [&](const auto& job) {
    const auto fault = job.second.fault();
    return fault && (cause == report::Cause::kNone || fault->finding.cause == cause);
  });
}

std::vector<std::pair<int, Wait>> CallAudit::waits() const {
  std::map<int, Wait> waits;
  for (const auto& [file, reader] : state_->readers) {
    const CallLogOwner& owner = reader.owner();
    if (const auto wait = state_->jobs.at(owner.job).wait_of(owner.rank); wait && owner.job == state_->latest) {
      waits[owner.rank] = *wait;
    }
  }
  return {waits.begin(), waits.end()};
}

int CallAudit::world() const { return state_->world; }

std::optional<double> CallAudit::last_exchange() const { return state_->last_exchange; }

void CallAudit::conclude(JobStatus& job) {
  poll();
  for (const auto& [file, reader] : state_->readers) {
    const CallLogOwner& owner = reader.owner();
    if (owner.job == state_->latest && std::ranges::count(job.ranks, owner.rank, &RankStatus::rank) == 0) {
      job.ranks.push_back({.rank = owner.rank});
      job.world = std::max(job.world, owner.world);
    }
  }
  const bool all_finished =
      std::ssize(job.ranks) >= job.world && std::ranges::all_of(job.ranks, [](const RankStatus& story) {
        return story.end == RankStatus::End::kExited && story.status == 0;
      });
  for (auto& [name, ledger] : state_->jobs) {
    ledger.close(all_finished);
    if (auto fault = ledger.fault(); fault && (!job.fault || fault->time < job.fault->time)) {
      job.fault = std::move(fault);
    }
  }
  for (auto& [rank, wait] : waits()) {
    std::ranges::find(job.ranks, rank, &RankStatus::rank)->wait = std::move(wait);
  }
}

std::vector<std::string> CallAudit::notes() const {
  std::vector<std::string> notes;
  for (const auto& [name, ledger] : state_->jobs) {
    if (const auto note = ledger.nan_note(); note && notes.empty()) {
      notes.push_back(*note);
    }
  }
  if (std::ranges::any_of(state_->readers, [](const auto& entry) { return entry.second.has_gap(); })) {
    notes.emplace_back(
        "older calls have been overwritten in the logs; running totals cover their order and the data that ranks "
        "must share, but not their sums, sends and receives");
  }
  return notes;
}

std::int64_t CallAudit::checked() const {
  return std::accumulate(state_->jobs.begin(), state_->jobs.end(), std::int64_t{0},
                         [](std::int64_t sum, const auto& job) { return sum + job.second.checked(); });
}

std::int64_t CallAudit::unchecked() const {
  return std::accumulate(state_->jobs.begin(), state_->jobs.end(), std::int64_t{0},
                         [](std::int64_t sum, const auto& job) { return sum + job.second.unchecked(); });
}

}  // namespace rankwise::failure
