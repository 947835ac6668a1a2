#include "failure/links/case_results.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace rankwise::failure {
namespace {

constexpr size_t kMostLinksNamed = 6;

// Broadcasts, all-gathers and reductions may pass data on through other ranks.
std::vector<Link> direct_links(const Trial& trial, int world) {
  using enum TrialOperation;
  std::vector<Link> links = trial.links;
  const bool from_all = trial.operation == kAllToAll || trial.operation == kAllToAllSingle;
  if (!from_all && trial.operation != kScatter && trial.operation != kGather) {
    return links;
  }
  for (int one = 0; one < world; ++one) {
    for (int other = 0; other < world; ++other) {
      if (one != other && (from_all || one == trial.root)) {
        links.push_back(trial.operation == kGather ? Link{other, one} : Link{one, other});
      }
    }
  }
  return links;
}

std::string trait_of(const TrialCase& which) {
  if (which.layout != TrialLayout::kContiguous) {
    return to_string(which.layout);
  }
  return which.size != TrialSize::kOdd ? to_string(which.size) : std::string(tensor::name_of(which.dtype));
}

}  // namespace

std::set<Link> CaseResult::wrong_links() const {
  std::set<Link> links;
  for (const DamageRecord& record : records) {
    if (record.has_link()) {
      links.insert(record.link());
    }
  }
  return links;
}

AllResults::AllResults(std::vector<RankResults> of_ranks)
    : by_rank(std::move(of_ranks)), world(static_cast<int>(by_rank.size())), trial_list(list_trials(world)) {
  for (const RankResults& of_rank : by_rank) {
    backend = backend.empty() ? of_rank.identity.backend : backend;
  }
  for (size_t index = 0; index < trial_list.size(); ++index) {
    const Trial& trial = trial_list[index];
    std::set<int> done;
    std::vector<DamageRecord> records;
    std::map<int, std::string> refusals;
    for (int rank = 0; rank < world; ++rank) {
      const auto found = by_rank[rank].outcomes.find(index);
      if (found == by_rank[rank].outcomes.end()) {
        continue;
      }
      const TrialOutcome& outcome = found->second;
      if (outcome.kind == TrialOutcome::Kind::kDone) {
        done.insert(rank);
      } else if (outcome.kind == TrialOutcome::Kind::kRefused) {
        refusals[rank] = outcome.error;
      }
      for (const Damage& damage : outcome.damage) {
        records.push_back({index, rank, damage});
      }
    }
    if (trial.operation == TrialOperation::kTiming || (done.empty() && refusals.empty())) {
      continue;
    }
    CaseResult& result = cases[trial];
    if (!refusals.empty()) {
      result.refusals[index] = std::move(refusals);
      // After a collective that one rank refused, the other ranks' buffers mean nothing.
      if (trial.links.empty()) {
        continue;
      }
    }
    std::ranges::copy_if(direct_links(trial, world), std::inserter(result.tried, result.tried.end()),
                         [&](const Link& link) { return done.contains(link[0]) && done.contains(link[1]); });
    const size_t participants = trial.links.empty() ? world : 2 * trial.links.size();
    result.wrong += records.empty() ? 0 : 1;
    result.right += records.empty() && done.size() == participants ? 1 : 0;
    result.records.insert(result.records.end(), records.begin(), records.end());
  }
}

std::vector<std::string> describe_cases(const std::set<TrialCase>& chosen, const AllResults& results) {
  if (chosen.empty()) {
    return {};
  }
  // Empty tensors are ignored, because they cannot be wrong and backends often accept them unchecked.
  std::set<TrialCase> others;
  for (const auto& [which, result] : results.cases) {
    if (which.operation == chosen.begin()->operation && which.size != TrialSize::kEmpty && !chosen.contains(which)) {
      others.insert(which);
    }
  }
  if (others.empty()) {
    return {"everything"};
  }
  std::vector<std::string> words;
  for (const TrialCase& which : chosen) {
    std::string word = trait_of(which);
    if (std::ranges::none_of(others, [&](const TrialCase& other) { return other.reduction == which.reduction; })) {
      word = to_string(which.reduction);
    } else if (std::ranges::any_of(others, [&](const TrialCase& other) { return trait_of(other) == word; })) {
      word = fmt::format("{} of {}", to_string(which.reduction), word);
    }
    if (std::ranges::find(words, word) == words.end()) {
      words.push_back(std::move(word));
    }
  }
  return words;
}

std::string describe_links(const std::set<Link>& links) {
  std::vector<std::string> names;
  for (auto link = links.begin(); link != links.end() && names.size() < kMostLinksNamed; ++link) {
    names.push_back(fmt::format("{} to {}", (*link)[0], (*link)[1]));
  }
  const size_t more = links.size() - names.size();
  return fmt::format("{}{}", fmt::join(names, ", "), more > 0 ? fmt::format(" and {} more", more) : "");
}

}  // namespace rankwise::failure
