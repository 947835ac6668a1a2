#include "testing/multirank/multiprocess_job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/clock.hpp"
#include "base/proc.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/blame/traceback.hpp"
#include "failure/evidence/native_stack.hpp"
#include "failure/evidence/python_evidence.hpp"
#include "failure/evidence/python_ranks.hpp"

namespace rankwise::testing {
namespace {

using End = failure::RankStatus::End;

constexpr int kErrorStatus = 10;  // MultiProcessTestCase.TEST_ERROR_EXIT_CODE.
constexpr double kUnwindingSeconds = 3;

failure::RankStatus status_of_process(int rank, const MultiProcessRank& observed) {
  // A rank that has sent its traceback counts as exited, however long its shutdown takes and however that ends.
  if (!observed.traceback.empty()) {
    failure::RankStatus status{.rank = rank, .end = End::kExited, .status = kErrorStatus, .ended = observed.ended};
    if (const auto traceback = failure::last_traceback(failure::clean_lines(observed.traceback))) {
      status.error = traceback->error;
      status.error->time = observed.ended;
    }
    return status;
  }
  if (!observed.exit_code) {
    return {.rank = rank, .end = End::kAlive, .frozen = base::status_of(observed.pid).is_stopped};
  }
  return {.rank = rank,
          .end = *observed.exit_code < 0 ? End::kSignalled : End::kExited,
          .status = std::abs(*observed.exit_code),
          .ended = observed.ended};
}

/// Rewrites exits with one of `codes` as successes, and returns a note for each such code.
std::vector<std::string> ignore_exit_codes(failure::JobStatus& job, const std::set<int>& codes) {
  std::map<int, std::vector<int>> ranks_by_code;
  for (failure::RankStatus& status : job.ranks) {
    const int code = status.end == End::kSignalled ? -status.status : status.status;
    if (code != 0 && codes.contains(code)) {
      ranks_by_code[code].push_back(status.rank);
      status.end = End::kExited;
      status.status = 0;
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

report::Report MultiProcessJob::diagnose(const std::vector<MultiProcessRank>& ranks, const std::set<int>& ignored_codes,
                                         bool hung) {
  failure::JobStatus job{.world = static_cast<int>(ranks.size()), .hung = hung};
  for (int rank = 0; rank < job.world; ++rank) {
    job.ranks.push_back(status_of_process(rank, ranks[rank]));
  }
  failure::ask_python_ranks(evidence_);
  failure::add_python_evidence(evidence_, job);
  // After an exception, a rank's current stack shows only its shutdown.
  for (failure::RankStatus& status : job.ranks) {
    if (status.error && status.end == End::kExited) {
      status.python_stack.clear();
    }
  }
  report::Report report{.verdict = report::Verdict::kFailed, .notes = ignore_exit_codes(job, ignored_codes)};
  audit_.conclude(job);
  const double deadline = base::unix_seconds() + kUnwindingSeconds;
  for (failure::RankStatus& status : job.ranks) {
    if (hung && status.end == End::kAlive && status.rank < std::ssize(ranks) && base::unix_seconds() < deadline) {
      status.native_stack = failure::stack_of(ranks[status.rank].pid).frames;
    }
  }
  report.findings = failure::first_failure(job);
  std::ranges::copy(audit_.notes(), std::back_inserter(report.notes));
  return report;
}

}  // namespace rankwise::testing
