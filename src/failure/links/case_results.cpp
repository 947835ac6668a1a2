#include "failure/links/results.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace rankwise::failure::trials {
namespace {

constexpr size_t kMostLinksNamed = 6;

// Broadcasts, all-gathers and reductions may pass data on through other ranks.
std::vector<Link> direct_links(const Trial& trial, int world) {
  using enum Operation;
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

std::string trait_of(const Case& which) {
  if (which.layout != Layout::kContiguous) {
    return to_string(which.layout);
  }
  return which.size != Size::kOdd ? to_string(which.size) : std::string(tensor::name_of(which.dtype));
}

}  // namespace

std::set<Link> CaseResult::wrong_links() const {
  std::set<Link> links;
  for (const Sighting& sighting : sightings) {
    if (sighting.has_link()) {
      links.insert(sighting.link());
    }
  }
  return links;
}

Results::Results(std::vector<Journal> of_ranks)
    : journals(std::move(of_ranks)), world(static_cast<int>(journals.size())), plan(plan_trials(world)) {
  for (const Journal& journal : journals) {
    backend = backend.empty() ? journal.identity.backend : backend;
  }
  for (size_t index = 0; index < plan.size(); ++index) {
    const Trial& trial = plan[index];
    std::set<int> done;
    std::vector<Sighting> sightings;
    std::map<int, std::string> refusals;
    for (int rank = 0; rank < world; ++rank) {
      const auto found = journals[rank].outcomes.find(index);
      if (found == journals[rank].outcomes.end()) {
        continue;
      }
      const Outcome& outcome = found->second;
      if (outcome.kind == Outcome::Kind::kDone) {
        done.insert(rank);
      } else if (outcome.kind == Outcome::Kind::kRefused) {
        refusals[rank] = outcome.error;
      }
      for (const Damage& damage : outcome.damage) {
        sightings.push_back({index, rank, damage});
      }
    }
    if (trial.operation == Operation::kTiming || (done.empty() && refusals.empty())) {
      continue;
    }
    CaseResult& result = cases[trial];
    if (!refusals.empty()) {
      result.refusals[index] = std::move(refusals);
      // What the others hold after a collective that one rank refused means nothing.
      if (trial.links.empty()) {
        continue;
      }
    }
    for (const Link& link : direct_links(trial, world)) {
      if (done.contains(link[0]) && done.contains(link[1])) {
        result.tried.insert(link);
      }
    }
    const size_t takers = trial.links.empty() ? world : 2 * trial.links.size();
    result.wrong += sightings.empty() ? 0 : 1;
    result.right += sightings.empty() && done.size() == takers ? 1 : 0;
    result.sightings.insert(result.sightings.end(), sightings.begin(), sightings.end());
  }
}

std::vector<std::string> describe_cases(const std::set<Case>& chosen, const Results& results) {
  if (chosen.empty()) {
    return {};
  }
  // An empty tensor cannot be wrong, and is often let through unseen.
  std::set<Case> spared;
  for (const auto& [which, result] : results.cases) {
    if (which.operation == chosen.begin()->operation && which.size != Size::kEmpty && !chosen.contains(which)) {
      spared.insert(which);
    }
  }
  if (spared.empty()) {
    return {"everything"};
  }
  std::vector<std::string> words;
  for (const Case& which : chosen) {
    std::string word = trait_of(which);
    if (std::ranges::none_of(spared, [&](const Case& other) { return other.reduction == which.reduction; })) {
      word = to_string(which.reduction);
    } else if (std::ranges::any_of(spared, [&](const Case& other) { return trait_of(other) == word; })) {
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

}  // namespace rankwise::failure::trials
