#include "check/driver/run_monitor.hpp"

#include <algorithm>

#include "base/integers.hpp"
#include "check/trace/writer.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/blame/rank_details.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "failure/evidence/python_ranks.hpp"

namespace rankwise::check {

namespace fs = std::filesystem;

RunMonitor::RunMonitor(fs::path trace, failure::LiveJob& job, const failure::MonitorOptions& options)
    : trace_(std::move(trace)), job_(job), audit_(job.evidence()), monitor_(job, audit_, options) {}

void RunMonitor::note_trace_growth() {
  constexpr std::string_view kPrefix = "rank-";
  std::error_code gone;
  for (const auto& entry : fs::directory_iterator(trace_, gone)) {
    const std::string name = entry.path().filename();
    const std::uintmax_t size = name.starts_with(kPrefix) && name.ends_with(".jsonl") ? entry.file_size(gone) : 0;
    if (size > 0 && std::exchange(log_sizes_[entry.path()], size) != size) {
      last_change_ = monitor_.now();
      monitor_.note_progress(base::leading_integer(name.substr(kPrefix.size())));
    }
  }
}

bool RunMonitor::waits_for_stopped_rank() const {
  std::set<int> awaited;
  for (const auto& [rank, wait] : monitor_.waits()) {
    awaited.insert(wait.awaited.begin(), wait.awaited.end());
  }
  return !awaited.empty() && std::ranges::all_of(awaited, [&](int rank) {
    const fs::path file = trace_ / log_name(rank, audit_.world(), 0);
    return fs::exists(file) && read_log(file).stopped;
  });
}

// Ranks whose calls disagree would wait until the hang timeout, and so would a rank that needs a stopped one. After any
// other fault the run goes on, so that the first wrong tensor can be named.
bool RunMonitor::cannot_go_on() {
  constexpr double kArrivalSeconds = 1;
  constexpr double kQuietSeconds = 5;
  note_trace_growth();
  if (std::min(monitor_.seconds_without_calls(), monitor_.now() - last_change_) >= kQuietSeconds) {
    last_change_ = monitor_.now();
    return waits_for_stopped_rank();
  }
  return monitor_.seconds_without_calls() >= kArrivalSeconds && audit_.has_fault(report::Cause::kCollective);
}

RunMonitor::Outcome RunMonitor::watch(const std::function<bool()>& is_enough) {
  constexpr double kPollSeconds = 0.1;
  const fs::path end_request = job_.evidence() / "end";
  bool has_enough = false;
  double next_poll = 0;
  const failure::Ending ending = monitor_.watch([&]() -> std::optional<failure::Ending> {
    if (monitor_.now() >= next_poll) {
      next_poll = monitor_.now() + kPollSeconds;
      has_enough = is_enough();
      if (cannot_go_on()) {
        return failure::Ending::kHung;
      }
    }
    return has_enough || fs::exists(end_request) ? std::optional(failure::Ending::kFinished) : std::nullopt;
  });
  // A rank may have requested the end and exited at once, and its parent may have taken that exit for a failure.
  return conclude(ending, has_enough || fs::exists(end_request));
}

RunMonitor::Outcome RunMonitor::conclude(failure::Ending ending, bool was_cut_short) {
  Outcome outcome{.processes = job_.status()};
  outcome.processes.hung = ending == failure::Ending::kHung;
  const bool reached_end = was_cut_short || std::ranges::all_of(outcome.processes.ranks, failure::has_finished);
  // Ranks that the recorder has stopped did not finish, so in a run that reached its end their ends stay unknown.
  failure::JobStatus status;
  if (!reached_end) {
    if (!job_.all_ended()) {
      failure::ask_python_ranks(job_.evidence(), outcome.processes.hung);
    }
    failure::add_python_evidence(job_.evidence(), status = outcome.processes);
  }
  audit_.conclude(status);
  outcome.collectives.last_exchange = audit_.last_exchange();
  const auto spawned = reached_end && !was_cut_short
                           ? failure::crashed_spawned_ranks(job_.evidence(), outcome.processes.world)
                           : std::nullopt;
  if (spawned) {
    outcome.failure = failure::first_failure(*spawned).at(0);
  } else if (reached_end && !audit_.has_fault(report::Cause::kCollective)) {
    outcome.collectives.fault = status.fault;
    outcome.collectives.notes = audit_.notes();
  } else {
    const std::vector<report::Finding> findings = failure::first_failure(status);
    outcome.failure = findings.empty() ? failure::first_failure(outcome.processes).at(0) : findings.front();
  }
  return outcome;
}

}  // namespace rankwise::check
