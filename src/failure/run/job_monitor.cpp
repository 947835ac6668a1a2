#include "failure/run/job_monitor.hpp"

#include <ranges>

#include "base/proc.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "process/interrupt.hpp"

namespace rankwise::failure {
namespace {

constexpr int kMonitorMilliseconds = 25;
constexpr double kAuditSeconds = 0.05;
constexpr double kLingerCheckSeconds = 0.25;
constexpr double kSettledSeconds = 0.1;
// How long to wait for all ranks to reach a faulty call. Only then is it known which of them are the minority.
constexpr double kArrivalSeconds = 5;
// How long a rank may wait for ranks that have all exited. Not every backend notices that a peer has left.
constexpr double kExitedPeerSeconds = 5;
constexpr double kRecentCallSeconds = 10;
// A longer step means that this process was suspended, which must not count against the ranks.
constexpr double kLongestStepSeconds = 1;

}  // namespace

JobMonitor::JobMonitor(LiveJob& job, CallAudit& audit, const MonitorOptions& options)
    : job_(job),
      audit_(audit),
      options_(options),
      processes_(static_cast<int>(job.ranks().size())),
      idleness_(options.sees_ranks ? options.idle_seconds : 0),
      spinning_(options.stall_seconds) {}

Ending JobMonitor::watch(const std::function<std::optional<Ending>()>& poll) {
  while (!job_.has_death() && !(options_.ends_at_fault && audit_.has_fault()) && !has_lingering_failure()) {
    if (job_.all_ended()) {
      return Ending::kFinished;
    }
    if (const std::optional<Ending> ending = poll()) {
      return *ending;
    }
    if (has_hung()) {
      return Ending::kHung;
    }
    if (const double limit = options_.limit_seconds; limit > 0 && now_ > limit) {
      return seconds_without_calls() < std::min(limit / 4, kRecentCallSeconds) ? Ending::kOverdue : Ending::kHung;
    }
    step();
  }
  // The grace time lets equal failures happen, and lets a culprit that has closed its connections exit.
  const double failed = now_;
  while (!job_.all_ended() && !has_settled() && (now_ < failed + options_.grace_seconds || awaits_arrivals(failed))) {
    step();
  }
  return Ending::kFailed;
}

void JobMonitor::step() {
  const std::vector<int> printed = job_.step(kMonitorMilliseconds);
  process::throw_if_interrupted();
  const auto before = std::exchange(last_step_, std::chrono::steady_clock::now());
  now_ += std::min(std::chrono::duration<double>(last_step_ - before).count(), kLongestStepSeconds);
  for (const int rank : printed) {
    stall_.note_output(audit_.world() > processes_ ? StallClock::kAnyRank : rank, now_);
    idleness_.note_activity();
  }
  if (now_ >= next_audit_) {
    next_audit_ = now_ + kAuditSeconds;
    if (audit_.poll()) {
      stall_.note_call(now_);
      idleness_.note_activity();
    }
    waits_ = audit_.waits();
    std::erase_if(waits_, [&](const auto& entry) { return entry.first < processes_ && !is_running(entry.first); });
  }
}

bool JobMonitor::is_running(int rank) const { return rank >= 0 && rank < processes_ && !job_.ranks()[rank].status; }

bool JobMonitor::is_blocked(int rank) const {
  return std::ranges::any_of(waits_, [&](const auto& entry) { return entry.first == rank && entry.second.certain; });
}

bool JobMonitor::is_awaited(int rank) const {
  return std::ranges::any_of(waits_,
                             [&](const auto& entry) { return std::ranges::count(entry.second.awaited, rank) > 0; });
}

// A thread or an exit handler can keep a Python rank alive long after an exception or sys.exit(1) has ended its
// program.
bool JobMonitor::has_lingering_failure() {
  if (now_ < last_linger_check_ + kLingerCheckSeconds) {
    return false;
  }
  last_linger_check_ = now_;
  JobStatus status{.world = processes_};
  for (int rank = 0; rank < processes_; ++rank) {
    status.ranks.push_back({.rank = rank, .end = RankStatus::End::kAlive});
  }
  add_python_evidence(job_.evidence(), status);
  // A world of another size consists of ranks that the program spawned, and their failure is for the program to judge.
  return status.world == processes_ && std::ranges::any_of(status.ranks, [&](const RankStatus& rank) {
           const bool raised = rank.error && !(rank.thread_error && rank.thread_error->text == rank.error->text);
           // A wrapper that only started the failed Python may go on to something else.
           return (raised || rank.status != 0) && is_running(rank.rank) &&
                  (base::executable_of(job_.ranks()[rank.rank].pid).starts_with("python") || is_awaited(rank.rank));
         });
}

bool JobMonitor::has_hung() {
  if (idleness_.is_idle(job_.supervisor(), now_)) {
    return true;
  }
  if (options_.stall_seconds <= 0) {
    return false;
  }
  // A rank whose call has failed is no longer in that call, and may have carried on.
  Waits waits = waits_;
  std::erase_if(waits, [](const auto& entry) { return entry.second.failed; });
  const double stalled = stall_.stalled_for(waits, now_);
  if (waits.empty() && options_.sees_ranks) {
    return spinning_.hung(job_.ranks(), stalled, now_);
  }
  const bool awaits_exited = std::ranges::any_of(waits | std::views::values, [&](const Wait& wait) {
    return wait.certain && !wait.awaited.empty() &&
           std::ranges::all_of(wait.awaited, [&](int rank) { return rank < processes_ && !is_running(rank); });
  });
  return stalled >= (awaits_exited ? std::min(options_.stall_seconds, kExitedPeerSeconds) : options_.stall_seconds);
}

bool JobMonitor::has_settled() const {
  return seconds_without_calls() >= kSettledSeconds &&
         std::ranges::all_of(std::views::iota(0, processes_),
                             [&](int rank) { return !is_running(rank) || is_blocked(rank); });
}

bool JobMonitor::awaits_arrivals(double failed) const {
  return !job_.has_death() && audit_.has_fault() && now_ <= failed + kArrivalSeconds &&
         seconds_without_calls() >= kSettledSeconds &&
         std::ranges::any_of(std::views::iota(0, processes_),
                             [&](int rank) { return is_running(rank) && !is_blocked(rank) && is_awaited(rank); });
}

}  // namespace rankwise::failure
