#include "failure/run/job_monitor.hpp"

#include <algorithm>
#include <chrono>

#include "failure/blame/stall_clock.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "failure/run/spin_detector.hpp"
#include "process/hang_detector.hpp"
#include "process/interrupt.hpp"
#include "process/process_facts.hpp"

namespace rankwise::failure {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kVigilMilliseconds = 25;
constexpr double kAuditSeconds = 0.05;
constexpr double kLingerCheckSeconds = 0.25;
constexpr double kSettledSeconds = 0.1;
// Who is in the minority is known only when the ranks have arrived at the call.
constexpr double kArrivalSeconds = 5;
constexpr double kDesertedSeconds = 5;
constexpr double kRecentCallSeconds = 10;
constexpr double kLongestStepSeconds = 1;

class Vigil {
 public:
  Vigil(LiveJob& job, CallAudit& audit, const std::filesystem::path& evidence, const RunOptions& options)
      : job_(job),
        audit_(audit),
        evidence_(evidence),
        options_(options),
        idleness_(options.hang_seconds),
        spinning_(options.hang_seconds) {}

  Ending keep() {
    while (!job_.has_death() && !(options_.watch && audit_.has_fault()) && !has_lingering_failure()) {
      if (job_.all_ended()) {
        return Ending::kFinished;
      }
      if (has_hung()) {
        return Ending::kHung;
      }
      if (const double limit = options_.limit_seconds; limit > 0 && now_ > limit) {
        return stall_.without_calls(now_) < std::min(limit / 4, kRecentCallSeconds) ? Ending::kOverdue : Ending::kHung;
      }
      step();
    }
    // Time for equal failures to happen, and for a culprit that closed its connections to exit.
    const double failed = now_;
    while (!job_.all_ended() && !has_settled() && (now_ < failed + options_.grace_seconds || awaits_arrivals(failed))) {
      step();
    }
    return Ending::kFailed;
  }

 private:
  void step() {
    const std::vector<int> printed = job_.step(kVigilMilliseconds);
    process::throw_if_interrupted();
    // Time in which the launcher itself was suspended does not count against the ranks.
    const Clock::time_point before = std::exchange(last_step_, Clock::now());
    now_ += std::min(std::chrono::duration<double>(last_step_ - before).count(), kLongestStepSeconds);
    for (const int rank : printed) {
      stall_.note_output(audit_.world() > options_.ranks ? StallClock::kAnyRank : rank, now_);
      idleness_.note_output();
    }
    if (now_ >= next_audit_) {
      next_audit_ = now_ + kAuditSeconds;
      if (audit_.poll()) {
        stall_.note_call(now_);
        idleness_.note_output();
      }
      waits_ = audit_.waits();
      std::erase_if(waits_,
                    [&](const auto& entry) { return entry.first < options_.ranks && !is_running(entry.first); });
    }
  }

  bool is_running(int rank) { return rank >= 0 && rank < options_.ranks && !job_.ranks()[rank].status; }

  bool is_blocked(int rank) {
    return std::ranges::any_of(waits_, [&](const auto& entry) { return entry.first == rank && entry.second.certain; });
  }

  bool is_awaited(int rank) {
    return std::ranges::any_of(waits_,
                               [&](const auto& entry) { return std::ranges::count(entry.second.awaited, rank) > 0; });
  }

  // A thread or an exit handler can keep a Python rank alive long after an exception or sys.exit(1) has ended it.
  bool has_lingering_failure() {
    if (now_ < next_linger_check_) {
      return false;
    }
    next_linger_check_ = now_ + kLingerCheckSeconds;
    JobStatus story{.world = options_.ranks};
    for (int rank = 0; rank < options_.ranks; ++rank) {
      story.ranks.push_back({.rank = rank, .end = RankStatus::End::kAlive});
    }
    add_python_evidence(evidence_, story);
    // Another world is that of ranks which the program spawned, and whose failure is for it to judge.
    return story.world == options_.ranks && std::ranges::any_of(story.ranks, [&](const RankStatus& rank) {
             const bool raised = rank.error && !(rank.thread_error && rank.thread_error->text == rank.error->text);
             // A program that only started that Python may go on to something else.
             return (raised || rank.status != 0) && is_running(rank.rank) &&
                    (process::executable_of(job_.ranks()[rank.rank].pid).starts_with("python") ||
                     is_awaited(rank.rank));
           });
  }

  bool has_hung() {
    if (options_.hang_seconds <= 0) {
      return false;
    }
    // A rank whose call has failed is no longer in it, and may have carried on.
    Waits waits = waits_;
    std::erase_if(waits, [](const auto& entry) { return entry.second.failed; });
    const bool is_idle = idleness_.hung(now_);
    if (waits.empty()) {
      return is_idle || spinning_.hung(job_.ranks(), stall_.stalled_for(waits, now_), now_);
    }
    // Not every backend notices that a peer has left.
    const bool is_deserted = std::ranges::any_of(waits, [&](const auto& entry) {
      const Wait& wait = entry.second;
      return wait.certain && !wait.awaited.empty() &&
             std::ranges::all_of(wait.awaited, [&](int rank) { return rank < options_.ranks && !is_running(rank); });
    });
    return stall_.stalled_for(waits, now_) >=
           (is_deserted ? std::min(options_.hang_seconds, kDesertedSeconds) : options_.hang_seconds);
  }

  bool has_settled() {
    for (int rank = 0; rank < options_.ranks; ++rank) {
      if (is_running(rank) && !is_blocked(rank)) {
        return false;
      }
    }
    return stall_.without_calls(now_) >= kSettledSeconds;
  }

  bool awaits_arrivals(double failed) {
    if (job_.has_death() || !audit_.has_fault() || now_ > failed + kArrivalSeconds ||
        stall_.without_calls(now_) < kSettledSeconds) {
      return false;
    }
    for (int rank = 0; rank < options_.ranks; ++rank) {
      if (is_running(rank) && !is_blocked(rank) && is_awaited(rank)) {
        return true;
      }
    }
    return false;
  }

  LiveJob& job_;
  CallAudit& audit_;
  const std::filesystem::path& evidence_;
  const RunOptions& options_;
  StallClock stall_;
  process::HangDetector idleness_;
  SpinDetector spinning_;
  Waits waits_;  // Of the ranks that still run.
  Clock::time_point last_step_ = Clock::now();
  double now_ = 0;
  double next_audit_ = 0;
  double next_linger_check_ = kLingerCheckSeconds;
};

}  // namespace

Ending keep_vigil(LiveJob& job, CallAudit& audit, const std::filesystem::path& evidence, const RunOptions& options) {
  return Vigil(job, audit, evidence, options).keep();
}

}  // namespace rankwise::failure
