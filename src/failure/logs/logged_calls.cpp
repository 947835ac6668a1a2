#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "failure/blame/rank_details.hpp"
#include "failure/blame/vote.hpp"
#include "failure/logs/logged_status.hpp"

namespace rankwise::failure {
namespace {

using Calls = std::map<int, std::string>;
using FactsByRank = std::map<int, const Fact*>;

FactsByRank first_of_each_rank(const Facts& facts, Meaning meaning, const RankResolver& resolver) {
  FactsByRank found;
  for (const Fact& fact : facts) {
    if (const int rank = fact.meaning == meaning ? resolver.rank_of(fact.process) : -1; rank >= 0) {
      found.emplace(rank, &fact);
    }
  }
  return found;
}

std::optional<CallFault> blame_minority(const Calls& calls, int world) {
  const auto call_of = [&](int rank) { return calls.at(rank); };
  std::vector<int> ranks(std::views::keys(calls).begin(), std::views::keys(calls).end());
  std::ranges::stable_sort(ranks, {}, call_of);  // Groups of equal size are shown in order of their calls' text.
  const Vote vote(ranks, call_of);
  if (vote.is_unanimous()) {
    return std::nullopt;
  }
  report::Finding finding{.cause = report::Cause::kCollective, .summary = "the ranks' calls disagree"};
  if (!vote.is_tied() || std::ssize(calls) >= std::max(world, calls.rbegin()->first + 1)) {
    finding.ranks = vote.minority();
    std::ranges::sort(finding.ranks);
  }
  constexpr size_t kMostShown = 4;
  for (size_t i = std::min(vote.groups.size(), kMostShown); i-- > 0;) {
    finding.details.push_back({"called", report::describe_ranks(vote.groups[i]) + ": " + call_of(vote.groups[i][0])});
  }
  return CallFault{.finding = finding};
}

std::optional<CallFault> compare_fingerprints(const Facts& facts, const RankResolver& resolver) {
  Calls calls;
  const FactsByRank own = first_of_each_rank(facts, Meaning::kCalled, resolver);
  std::ranges::for_each(own, [&](const auto& entry) { calls[entry.first] = entry.second->text; });
  // A rank's description of another rank's call has crossed the network, and some versions garble it, so each rank's
  // own description takes precedence.
  const Fact* writer = nullptr;
  int agreed = 0;  // A rank names the first rank that differs from it, so all earlier ranks agree with it.
  for (const Fact& fact : facts) {
    writer = fact.meaning == Meaning::kCalled ? &fact : writer;
    if (const int other = fact.meaning == Meaning::kOtherCalled ? resolver.rank_of(fact.process) : -1;
        other >= 0 && writer != nullptr) {
      calls.emplace(other, fact.text);
      for (; agreed < other; ++agreed) {
        calls.emplace(agreed, writer->text);
      }
    }
  }
  return blame_minority(calls, resolver.world());
}

std::string group_of(int rank, const FactsByRank& enqueued) {
  const auto found = enqueued.find(rank);
  return found == enqueued.end() ? "" : found->second->group;
}

// The part of a call's description that must be equal on all ranks. Empty for sends and receives, which are numbered
// separately.
std::string common_part(const std::string& call) {
  if (mentions(call, {"=SEND", "=RECV", "=COALESCED"})) {
    return "";
  }
  return mentions(call, {"=ALLTOALL", "=GATHER", "=SCATTER"}) ? call.substr(0, call.find(',')) : call;
}

std::optional<CallFault> compare_timeouts(const Facts& facts, const RankResolver& resolver) {
  const FactsByRank enqueued = first_of_each_rank(facts, Meaning::kEnqueued, resolver);
  std::map<std::pair<std::string, std::int64_t>, Calls> by_number;
  std::map<std::pair<std::string, std::int64_t>, std::set<int>> members;
  const FactsByRank waited = first_of_each_rank(facts, Meaning::kWaitedIn, resolver);
  const bool groups_are_known =
      std::ranges::all_of(waited, [&](const auto& entry) { return enqueued.contains(entry.first); });
  for (const auto& [rank, fact] : waited) {
    const std::pair key(groups_are_known ? group_of(rank, enqueued) : "", fact->number);
    if (const std::string call = common_part(fact->text); !call.empty() && fact->number > 0) {
      by_number[key][rank] = fmt::format("SeqNum={}, {}", fact->number, call);
      members[key].insert(fact->process.member < 0 ? rank : fact->process.member);
    }
  }
  for (const auto& [key, calls] : by_number) {
    // Two ranks with the same number within their group must be in different groups.
    if (auto fault = members[key].size() == calls.size() ? blame_minority(calls, resolver.world()) : std::nullopt) {
      return fault;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<CallFault> find_logged_disagreement(const Facts& facts, const RankResolver& resolver) {
  auto fault = compare_fingerprints(facts, resolver);
  fault = fault ? fault : compare_timeouts(facts, resolver);
  const auto first_report = std::ranges::find_if(facts, [&](const Fact& fact) {
    return fact.meaning == Meaning::kCalled || fact.meaning == Meaning::kDisagreed ||
           (fault && fact.meaning == Meaning::kWaitedIn);
  });
  if (first_report == facts.end()) {
    return std::nullopt;
  }
  if (!fault) {
    const int rank = resolver.rank_of(first_report->process);
    const std::string noticed =
        fmt::format("by {}: {}", rank < 0 ? "a rank" : report::describe_ranks({rank}), first_report->text);
    fault = {{.cause = report::Cause::kCollective,
              .summary = "the ranks' calls disagree",
              .details = {{"noticed", noticed}}}};
  }
  fault->time = static_cast<double>(first_report->position.order);
  return fault;
}

std::map<int, Wait> find_logged_waits(const Facts& facts, const RankResolver& resolver) {
  const FactsByRank waited = first_of_each_rank(facts, Meaning::kWaitedIn, resolver);
  const FactsByRank enqueued = first_of_each_rank(facts, Meaning::kEnqueued, resolver);
  std::map<std::pair<std::string, std::int64_t>, std::vector<int>> behind;
  std::map<int, Wait> waits;
  for (const auto& [rank, fact] : waited) {
    const auto [entry, is_new] = behind.try_emplace({group_of(rank, enqueued), fact->number});
    const std::string& group = entry->first.first;
    for (auto other = enqueued.begin(); is_new && other != enqueued.end(); ++other) {
      const Fact& progress = *other->second;
      if (waited.contains(other->first) || (!group.empty() && progress.group != group)) {
        continue;
      }
      if (progress.number >= fact->number) {
        waits[other->first] = {.call = fmt::format("call #{}", fact->number)};
      } else if (!group.empty() || fact->process.member == rank) {
        constexpr size_t kMostAwaited = 256;
        entry->second.resize(std::min(entry->second.size(), kMostAwaited));
        entry->second.push_back(other->first);
      }
    }
    waits[rank] = {.call = fmt::format("call #{} ({})", fact->number, fact->text), .awaited = entry->second};
  }
  for (const auto& [rank, fact] : first_of_each_rank(facts, Meaning::kAbsent, resolver)) {
    Wait& wait = waits.try_emplace(rank, Wait{.call = "a monitored barrier"}).first->second;
    for (const int member : fact->ranks) {
      if (const int absent = resolver.rank_of({.member = member}); absent >= 0) {
        wait.awaited.push_back(absent);
      }
    }
  }
  return waits;
}

}  // namespace rankwise::failure
