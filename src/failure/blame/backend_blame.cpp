#include "failure/blame/backend_blame.hpp"

#include <set>

#include "failure/blame/backend_error.hpp"
#include "failure/blame/vote.hpp"

namespace rankwise::failure {
namespace {

/// Blames the smallest group of callers, or all groups that tie for smallest.
report::Finding mismatch_finding(const BackendError& error) {
  std::vector<std::vector<int>> groups;
  std::ranges::transform(error.mismatch->groups, std::back_inserter(groups), &CallMismatch::Callers::ranks);
  std::erase(groups, std::vector<int>());
  // The backend lists the smallest group first. The last one looks smaller than it is if a log has cut it short.
  const std::vector<int> callers = Vote(groups).in_groups_of_at_most(groups.empty() ? 0 : groups[0].size());
  const std::set culprits(callers.begin(), callers.end());
  return {
      .cause = report::Cause::kCollective, .ranks = {culprits.begin(), culprits.end()}, .summary = error.mismatch_text};
}

std::vector<int> awaited_ranks(const BackendError& error) {
  if (error.timeout && !error.timeout->ranks.empty()) {
    return error.timeout->held_up_by ? std::vector{*error.timeout->held_up_by} : error.timeout->ranks;
  }
  return error.lost ? error.lost->ranks : std::vector<int>();
}

}  // namespace

std::optional<RankError::Kind> kind_of_backend_error(std::string_view text) {
  if (const std::optional<BackendError> error = parse_backend_error(text)) {
    return error->is_timeout() ? RankError::Kind::kTimeout : RankError::Kind::kLostPeer;
  }
  return std::nullopt;
}

JobStatus with_backend_errors(JobStatus job) {
  for (RankStatus& status : job.ranks) {
    const std::optional<BackendError> error = status.error ? parse_backend_error(status.error->text) : std::nullopt;
    if (error && error->mismatch) {
      if (!job.fault) {
        job.fault = {mismatch_finding(*error), status.error->time ? status.error->time : status.ended};
      }
    } else if (error && (!status.wait || status.wait->awaited.empty())) {
      status.wait = status.wait.value_or(Wait{.call = error->operation, .failed = true});
      status.wait->awaited = awaited_ranks(*error);
      std::erase_if(status.wait->awaited, [&](int rank) { return job.world > 0 && rank >= job.world; });
    }
  }
  return job;
}

}  // namespace rankwise::failure
