#include "check/driver/run_monitor.hpp"

#include <algorithm>
#include <fstream>
#include <set>

#include "check/trace/reader.hpp"
#include "check/trace/writer.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/evidence/exit_status.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "failure/evidence/python_ranks.hpp"

namespace rankwise::check {

namespace fs = std::filesystem;

RunMonitor::RunMonitor(fs::path trace, bool watches_data, double stall_seconds, process::Job& job)
    : trace_(std::move(trace)),
      evidence_(trace_ / "evidence"),
      stall_seconds_(stall_seconds),
      launched_ranks_(job.ranks),
      sees_idleness_(job.hang_seconds > 0),
      audit_(evidence_) {
  fs::create_directory(evidence_);
  job.evidence = evidence_;
  job.stop_file = evidence_ / "stop";
  job.end_file = evidence_ / "end";
  job.environment.merge(failure::evidence_environment(evidence_, watches_data));
}

// A rank's output is in rank-R.log, and its events in rank-R-of-N.jsonl.
void RunMonitor::note_growth(const fs::path& folder, std::string_view extension) {
  std::error_code gone;
  for (const auto& entry : fs::directory_iterator(folder, gone)) {
    const std::string name = entry.path().filename();
    const std::uintmax_t size = name.starts_with("rank-") && name.ends_with(extension) ? entry.file_size(gone) : 0;
    if (size > 0 && std::exchange(sizes_[entry.path()], size) != size) {
      still_polls_ = extension == ".log" ? still_polls_ : 0;
      const bool is_mixed = extension == ".log" && audit_.world() > launched_ranks_;
      stall_.note_output(
          is_mixed ? failure::StallClock::kAnyRank : static_cast<int>(std::strtol(&name[5], nullptr, 10)), now_);
    }
  }
}

bool RunMonitor::has_stalled() {
  note_growth(trace_ / "logs", ".log");
  note_growth(trace_, ".jsonl");
  failure::Waits waits = audit_.waits();
  std::erase_if(waits, [](const auto& entry) { return entry.second.failed; });
  return stall_seconds_ > 0 && (!waits.empty() || !sees_idleness_) && stall_.stalled_for(waits, now_) >= stall_seconds_;
}

bool RunMonitor::waits_for_stopped_rank() const {
  std::set<int> awaited;
  for (const auto& [rank, wait] : audit_.waits()) {
    awaited.insert(wait.awaited.begin(), wait.awaited.end());
  }
  return !awaited.empty() && std::ranges::all_of(awaited, [&](int rank) {
    const fs::path file = trace_ / log_name(rank, audit_.world(), 0);
    return fs::exists(file) && read_log(file).stopped;
  });
}

void RunMonitor::poll() {
  constexpr int kPollsBetweenLooks = 50;
  constexpr int kPollsForLatecomers = 10;
  constexpr double kLongestPause = 1;  // Time in which the check itself was suspended does not count.
  const auto time = std::chrono::steady_clock::now();
  now_ += std::min(std::chrono::duration<double>(time - last_poll_.value_or(time)).count(), kLongestPause);
  last_poll_ = time;
  quiet_polls_ = audit_.poll() ? 0 : quiet_polls_ + 1;
  if (quiet_polls_ == 0) {
    stall_.note_call(now_);
  }
  still_polls_ = quiet_polls_ == 0 ? 0 : still_polls_ + 1;
  // Ranks whose calls disagree would wait until the hang timeout, and so would one that needs a stopped rank. After
  // any other fault the run goes on, so that the first wrong tensor can be named.
  if (has_stalled() || (quiet_polls_ == kPollsForLatecomers && audit_.has_fault(report::Cause::kCollective)) ||
      (still_polls_ > 0 && still_polls_ % kPollsBetweenLooks == 0 && waits_for_stopped_rank())) {
    const std::ofstream created(evidence_ / "stop");
  }
}

void RunMonitor::end_run() const { const std::ofstream created(evidence_ / "end"); }

RunMonitor::Outcome RunMonitor::conclude(const process::JobResult& result) {
  const auto is_clean = [](const process::RankExit& exit) { return exit.exit_code == 0 && exit.signal == 0; };
  const bool reached_end = result.ended_on_request || std::ranges::all_of(result.ranks, is_clean);
  // Ranks that the recorder has stopped did not finish, so their ends are left unknown.
  failure::JobStatus story;
  if (!reached_end) {
    story = failure::status_of_exit(result);
    failure::add_python_evidence(evidence_, story);
  }
  audit_.conclude(story);
  if (reached_end && !result.ended_on_request) {
    if (const auto spawned = failure::crashed_spawned_ranks(evidence_, launched_ranks_)) {
      return {.failure = failure::first_failure(*spawned).at(0), .watched = {}};
    }
  }
  if (reached_end && !audit_.has_fault(report::Cause::kCollective)) {
    return {.failure = std::nullopt,
            .watched = {.fault = story.fault, .notes = audit_.notes(), .last_exchange = audit_.last_exchange()}};
  }
  const std::vector<report::Finding> findings = failure::first_failure(story);
  return {
      .failure = findings.empty() ? failure::first_failure(failure::status_of_exit(result)).at(0) : findings.front(),
      .watched = {.last_exchange = audit_.last_exchange()}};
}

}  // namespace rankwise::check
