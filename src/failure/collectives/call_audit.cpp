#include "failure/collectives/call_audit.hpp"

#include <fmt/format.h>

#include <numeric>
#include <ranges>

#include "base/describe_count.hpp"
#include "failure/blame/rank_details.hpp"

namespace rankwise::failure {
namespace {

bool carries_tensors(const Call& call) {
  const auto is_tensor = [](const Payload& payload) { return payload.count > 1; };
  return call.group.members.size() > 1 &&
         (std::ranges::any_of(call.sent, is_tensor) || std::ranges::any_of(call.expected, is_tensor));
}

}  // namespace

bool CallAudit::poll() {
  std::vector<std::pair<std::filesystem::file_time_type, std::filesystem::path>> fresh;
  std::error_code absent;
  for (const auto& folder : folders_) {
    for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
      if (entry.path().extension() == ".calls" && !readers_.contains(entry.path())) {
        fresh.emplace_back(entry.last_write_time(), entry.path());
      }
    }
  }
  std::ranges::sort(fresh);
  for (const auto& [time, file] : fresh) {
    latest_ = readers_.try_emplace(file, file).first->second.owner();
  }
  bool moved = false;
  for (auto& [file, reader] : readers_) {
    CallMatcher& matcher = jobs_[reader.owner().job];
    const int rank = reader.owner().rank;
    moved |= reader.read([&](CallEvent&& event) {
      if (const Call* call = std::get_if<Call>(&event); call != nullptr && carries_tensors(*call)) {
        last_exchange_ = std::max(last_exchange_.value_or(0), call->time);
      }
      matcher.add(rank, std::move(event));
    });
    if (reader.has_gap()) {
      matcher.note_gap();
    }
  }
  std::ranges::for_each(std::views::values(jobs_), &CallMatcher::check_ready);
  return moved;
}

bool CallAudit::has_fault(report::Cause cause) const {
  return std::ranges::any_of(jobs_, [&](const auto& job) {
    const auto fault = job.second.fault();
    return fault && (cause == report::Cause::kNone || fault->finding.cause == cause);
  });
}

std::vector<std::pair<int, Wait>> CallAudit::waits() const {
  std::map<int, Wait> waits;
  for (const auto& [file, reader] : readers_) {
    const CallLogOwner& owner = reader.owner();
    if (const auto wait = jobs_.at(owner.job).wait_of(owner.rank); wait && owner.job == latest_.job) {
      waits[owner.rank] = *wait;
    }
  }
  return {waits.begin(), waits.end()};
}

void CallAudit::conclude(JobStatus& job) {
  poll();
  for (const auto& [file, reader] : readers_) {
    const CallLogOwner& owner = reader.owner();
    if (owner.job == latest_.job && std::ranges::count(job.ranks, owner.rank, &RankStatus::rank) == 0) {
      job.ranks.push_back({.rank = owner.rank});
      job.world = std::max(job.world, owner.world);
    }
  }
  const bool all_finished = std::ssize(job.ranks) >= job.world && std::ranges::all_of(job.ranks, has_finished);
  for (auto& [name, matcher] : jobs_) {
    matcher.close(all_finished);
    if (auto fault = matcher.fault(); fault && (!job.fault || fault->time < job.fault->time)) {
      job.fault = std::move(fault);
    }
  }
  for (auto& [rank, wait] : waits()) {
    std::ranges::find(job.ranks, rank, &RankStatus::rank)->wait = std::move(wait);
  }
}

std::vector<std::string> CallAudit::notes() const {
  std::vector<std::string> notes;
  for (const auto& [name, matcher] : jobs_) {
    if (const auto note = matcher.nan_note(); note && notes.empty()) {
      notes.push_back(*note);
    }
  }
  std::int64_t unread = 0;
  std::ranges::for_each(jobs_, [&](const auto& job) { unread += job.second.unread(); });
  if (unread > 0 && latest_.watches_data) {
    notes.push_back(fmt::format("the data of {} could not be read, as after a race or in a batch, and is not checked",
                                base::describe_count(unread, "call")));
  }
  if (std::ranges::any_of(jobs_, [](const auto& job) { return job.second.has_captures(); })) {
    notes.emplace_back("calls were captured in a graph; from then on, those of their group are not checked");
  }
  if (std::ranges::any_of(readers_, [](const auto& entry) { return entry.second.has_gap(); })) {
    notes.emplace_back(
        "older calls have been overwritten in the logs; running totals cover their order and the data that ranks "
        "must share, but not their sums, sends and receives");
  }
  return notes;
}

std::int64_t CallAudit::checked() const {
  return std::accumulate(jobs_.begin(), jobs_.end(), std::int64_t{0},
                         [](std::int64_t sum, const auto& job) { return sum + job.second.checked(); });
}

std::int64_t CallAudit::unchecked() const {
  return std::accumulate(jobs_.begin(), jobs_.end(), std::int64_t{0},
                         [](std::int64_t sum, const auto& job) { return sum + job.second.unchecked(); });
}

}  // namespace rankwise::failure
