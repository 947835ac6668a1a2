#include "testing/multirank/harness_job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/clock.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/blame/traceback.hpp"
#include "failure/evidence/native_stack.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "failure/evidence/python_ranks.hpp"
#include "process/process_facts.hpp"

namespace rankwise::testing {
namespace {

using End = failure::RankStatus::End;

constexpr int kErrorStatus = 10;  // MultiProcessTestCase.TEST_ERROR_EXIT_CODE.
constexpr double kUnwindingSeconds = 3;

failure::RankStatus story_in_harness(int rank, const HarnessRank& seen) {
  // A rank that has sent its traceback is on its way out, however long its shutdown takes and however that ends.
  if (!seen.traceback.empty()) {
    failure::RankStatus story{.rank = rank, .end = End::kExited, .status = kErrorStatus, .ended = seen.ended};
    if (const auto traceback = failure::last_traceback(failure::clean_lines(seen.traceback))) {
      story.error = traceback->error;
      story.error->time = seen.ended;
    }
    return story;
  }
  if (!seen.exit_code) {
    return {.rank = rank, .end = End::kAlive, .frozen = process::facts_of(seen.pid).is_stopped};
  }
  return {.rank = rank,
          .end = *seen.exit_code < 0 ? End::kSignalled : End::kExited,
          .status = std::abs(*seen.exit_code),
          .ended = seen.ended};
}

std::vector<std::string> excuse(failure::JobStatus& job, const std::set<int>& codes) {
  std::map<int, std::vector<int>> ranks_by_code;
  for (failure::RankStatus& story : job.ranks) {
    const int code = story.end == End::kSignalled ? -story.status : story.status;
    if (code != 0 && codes.contains(code)) {
      ranks_by_code[code].push_back(story.rank);
      story.end = End::kExited;
      story.status = 0;
    }
  }
  std::vector<std::string> notes;
  notes.reserve(ranks_by_code.size());
  for (const auto& [code, ranks] : ranks_by_code) {
    notes.push_back(fmt::format("exit code {} of {} is a skip or is expected by the test, and counts as 0", code,
                                report::describe_ranks(ranks)));
  }
  return notes;
}

}  // namespace

report::Report HarnessJob::conclude(const std::vector<HarnessRank>& ranks, const std::set<int>& excused, bool hung) {
  failure::JobStatus job{.world = static_cast<int>(ranks.size()), .hung = hung};
  for (int rank = 0; rank < job.world; ++rank) {
    job.ranks.push_back(story_in_harness(rank, ranks[rank]));
  }
  failure::ask_python_ranks(evidence_);
  failure::add_python_evidence(evidence_, job);
  // Where a rank that has raised is now, on its way out, says nothing.
  for (failure::RankStatus& story : job.ranks) {
    if (story.error && story.end == End::kExited) {
      story.python_stack.clear();
    }
  }
  report::Report report{.verdict = report::Verdict::kFailed, .notes = excuse(job, excused)};
  audit_.conclude(job);
  const double deadline = base::unix_seconds() + kUnwindingSeconds;
  for (failure::RankStatus& story : job.ranks) {
    if (hung && story.end == End::kAlive && story.rank < std::ssize(ranks) && base::unix_seconds() < deadline) {
      story.native_stack = failure::stack_of(ranks[story.rank].pid).frames;
    }
  }
  report.findings = failure::first_failure(job);
  std::ranges::copy(audit_.notes(), std::back_inserter(report.notes));
  return report;
}

}  // namespace rankwise::testing
