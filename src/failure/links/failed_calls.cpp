#include <fmt/format.h>

#include <ranges>

#include "failure/links/analysis.hpp"

namespace rankwise::failure {
namespace {

using Kind = TrialOutcome::Kind;

/// How the ranks came out of the trial that ended the run.
struct LastTrial {
  size_t index = 0;
  std::vector<int> inside{};  ///< The ranks whose call never returned.
  std::map<Kind, std::vector<int>> ranks{};
};

std::optional<LastTrial> find_last_trial(const AllResults& results) {
  std::optional<LastTrial> last;
  for (const RankResults& of_rank : results.by_rank) {
    if (of_rank.unfinished || !of_rank.outcomes.empty()) {
      const size_t index = of_rank.unfinished ? *of_rank.unfinished : of_rank.outcomes.rbegin()->first;
      last = {.index = std::max(index, last ? last->index : 0)};
    }
  }
  if (!last || last->index >= results.trial_list.size() ||
      std::ranges::any_of(results.by_rank, &RankResults::complete)) {
    return std::nullopt;
  }
  for (int rank = 0; rank < results.world; ++rank) {
    const RankResults& of_rank = results.by_rank[rank];
    const auto found = of_rank.outcomes.find(last->index);
    if (of_rank.unfinished == last->index || (found != of_rank.outcomes.end() && found->second.kind == Kind::kStuck)) {
      last->inside.push_back(rank);
    }
    if (found != of_rank.outcomes.end()) {
      last->ranks[found->second.kind].push_back(rank);
    }
  }
  return last;
}

std::vector<Link> links_of(const Trial& trial, const std::vector<int>& ranks) {
  std::vector<Link> links = trial.links;
  std::erase_if(links, [&](const Link& link) { return std::ranges::find_first_of(ranks, link) == ranks.end(); });
  std::ranges::sort(links);
  return links;
}

report::Finding error_finding(const AllResults& results, size_t index, const std::map<int, std::string>& errors) {
  const Trial& trial = results.trial_list[index];
  report::Finding finding{
      .cause = report::Cause::kException, .name = to_string(trial.operation), .summary = errors.begin()->second};
  std::ranges::copy(std::views::keys(errors), std::back_inserter(finding.ranks));
  finding.links = links_of(trial, finding.ranks);
  finding.details.push_back({"trial", describe_trial(trial, finding.ranks.front())});
  return finding;
}

// Ranks that timed out were waiting for another rank, so they are not the culprits.
report::Finding stall_finding(const AllResults& results, LastTrial last, bool is_hang) {
  const Trial& trial = results.trial_list[last.index];
  const std::vector<int>& gave_up = last.ranks[is_hang ? Kind::kTimedOut : Kind::kLostPeer];
  std::vector<int> affected = last.inside;
  affected.insert(affected.end(), gave_up.begin(), gave_up.end());
  report::Finding finding{
      .cause = is_hang ? report::Cause::kHang : report::Cause::kException,
      .name = to_string(trial.operation),
      .summary = fmt::format("{}'s {} {} on {}", results.backend, to_string(trial.operation),
                             is_hang ? "did not finish" : "lost a connection", report::describe_ranks(affected)),
      .details = {{"trial", describe_trial(trial, affected.front())}},
      .links = links_of(trial, affected)};
  if (!gave_up.empty()) {
    finding.ranks = last.inside;
    finding.details.push_back({"error", results.by_rank[gave_up.front()].outcomes.at(last.index).error});
  }
  return finding;
}

std::vector<report::Finding> explain_end(const AllResults& results, std::vector<report::Finding> of_job) {
  std::optional<LastTrial> last = find_last_trial(results);
  if (!last) {
    if (!of_job.empty()) {
      const bool is_over = std::ranges::any_of(results.by_rank, &RankResults::complete);
      of_job[0].details.insert(of_job[0].details.begin(),
                               {"trial", is_over ? "none: all were over" : "none: the ranks were still starting"});
    }
    return of_job;
  }
  const Trial& trial = results.trial_list[last->index];
  const bool job_hung = !of_job.empty() && of_job[0].cause == report::Cause::kHang && !last->inside.empty();
  const bool has_died = !of_job.empty() && !job_hung && !last->ranks.contains(Kind::kStuck);
  if (has_died) {
    report::Finding& first = of_job[0];
    first.name = to_string(trial.operation);
    first.details.insert(first.details.begin(),
                         {"trial", describe_trial(trial, first.ranks.empty() ? -1 : first.ranks[0])});
    return of_job;
  }
  if (last->ranks.contains(Kind::kRefused)) {
    std::map<int, std::string> errors;
    for (const int rank : last->ranks[Kind::kRefused]) {
      errors[rank] = results.by_rank[rank].outcomes.at(last->index).error;
    }
    return {error_finding(results, last->index, errors)};
  }
  const bool is_hang = job_hung || last->ranks.contains(Kind::kStuck) || last->ranks.contains(Kind::kTimedOut);
  if (!is_hang && !last->ranks.contains(Kind::kLostPeer)) {
    return {};
  }
  report::Finding finding = stall_finding(results, *last, is_hang);
  // The launcher mistakes a rank that waits at the store for a hung one. Its stacks are used only if it blames the same
  // ranks.
  if (job_hung && of_job[0].ranks == finding.ranks) {
    finding.details.insert(finding.details.end(), of_job[0].details.begin(), of_job[0].details.end());
  }
  return {finding};
}

}  // namespace

FailedCalls judge_failed_calls(const AllResults& results, std::vector<report::Finding> of_job) {
  FailedCalls failed{.findings = explain_end(results, std::move(of_job))};
  const std::optional<LastTrial> last = find_last_trial(results);
  std::set<TrialOperation> reported;
  for (const auto& [which, result] : results.cases) {
    if (result.refusals.empty() || (last && result.refusals.begin()->first == last->index)) {
      continue;
    }
    if (result.right + result.wrong == 0 && result.tried.empty()) {
      failed.lacking.insert(which);
    } else if (reported.insert(which.operation).second) {
      report::Finding finding = error_finding(results, result.refusals.begin()->first, result.refusals.begin()->second);
      finding.details.push_back({"yet", "the same call works between other ranks"});
      failed.findings.push_back(std::move(finding));
    }
  }
  for (const report::Finding& finding : failed.findings) {
    failed.failed_links.insert(finding.links.begin(), finding.links.end());
  }
  return failed;
}

}  // namespace rankwise::failure
