#include "failure/logs/logged_calls.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::failure {
namespace {

using Calls = std::map<int, std::string>;
using FactsByRank = std::map<int, const Fact*>;

FactsByRank first_of_each_rank(const Facts& facts, Meaning meaning, const Roster& roster) {
  FactsByRank found;
  for (const Fact& fact : facts) {
    if (const int rank = fact.meaning == meaning ? roster.rank_of(fact.who) : -1; rank >= 0) {
      found.emplace(rank, &fact);
    }
  }
  return found;
}

std::optional<CallFault> blame_minority(const Calls& calls, int world) {
  std::map<std::string, std::vector<int>> by_call;
  std::ranges::for_each(calls, [&](const auto& entry) { by_call[entry.second].push_back(entry.first); });
  if (by_call.size() < 2) {
    return std::nullopt;
  }
  std::vector<std::pair<std::string, std::vector<int>>> camps(by_call.begin(), by_call.end());
  std::ranges::stable_sort(camps, std::greater{}, [](const auto& camp) { return camp.second.size(); });
  report::Finding finding{.cause = report::Cause::kCollective, .summary = "the ranks' calls disagree"};
  const bool has_majority = camps[0].second.size() > camps[1].second.size();
  const bool is_whole = calls.size() >= static_cast<size_t>(std::max(world, calls.rbegin()->first + 1));
  for (size_t i = has_majority ? 1 : 0; i < camps.size() && (has_majority || is_whole); ++i) {
    finding.ranks.insert(finding.ranks.end(), camps[i].second.begin(), camps[i].second.end());
  }
  std::ranges::sort(finding.ranks);
  constexpr size_t kMostShown = 4;
  for (size_t i = std::min(camps.size(), kMostShown); i-- > 0;) {
    finding.details.push_back({"called", report::describe_ranks(camps[i].second) + ": " + camps[i].first});
  }
  return CallFault{.finding = finding};
}

std::optional<CallFault> compare_fingerprints(const Facts& facts, const Roster& roster) {
  Calls calls;
  const FactsByRank own = first_of_each_rank(facts, Meaning::kCalled, roster);
  std::ranges::for_each(own, [&](const auto& entry) { calls[entry.first] = entry.second->text; });
  // A rank's account of another's call has crossed the network, and some versions garble it.
  const Fact* writer = nullptr;
  int agreed = 0;  // A rank names the first that differs from it, so those before that one do not.
  for (const Fact& fact : facts) {
    writer = fact.meaning == Meaning::kCalled ? &fact : writer;
    if (const int other = fact.meaning == Meaning::kOtherCalled ? roster.rank_of(fact.who) : -1;
        other >= 0 && writer != nullptr) {
      calls.emplace(other, fact.text);
      for (; agreed < other; ++agreed) {
        calls.emplace(agreed, writer->text);
      }
    }
  }
  return blame_minority(calls, roster.world());
}

std::string group_of(int rank, const FactsByRank& enqueued) {
  const auto found = enqueued.find(rank);
  return found == enqueued.end() ? "" : found->second->group;
}

// What must be equal on all ranks. Empty for messages between two ranks, which are numbered apart.
std::string common_part(const std::string& call) {
  const auto is_any = [&](std::initializer_list<const char*> names) {
    return std::ranges::any_of(names, [&](const char* name) { return call.find(name) != std::string::npos; });
  };
  if (is_any({"=SEND", "=RECV", "=COALESCED"})) {
    return "";
  }
  return is_any({"=ALLTOALL", "=GATHER", "=SCATTER"}) ? call.substr(0, call.find(',')) : call;
}

std::optional<CallFault> compare_timeouts(const Facts& facts, const Roster& roster) {
  const FactsByRank enqueued = first_of_each_rank(facts, Meaning::kEnqueued, roster);
  std::map<std::pair<std::string, std::int64_t>, Calls> by_number;
  std::map<std::pair<std::string, std::int64_t>, std::set<int>> members;
  const FactsByRank waited = first_of_each_rank(facts, Meaning::kWaitedIn, roster);
  const bool groups_are_known =
      std::ranges::all_of(waited, [&](const auto& entry) { return enqueued.contains(entry.first); });
  for (const auto& [rank, fact] : waited) {
    const std::pair key(groups_are_known ? group_of(rank, enqueued) : "", fact->number);
    if (const std::string call = common_part(fact->text); !call.empty() && fact->number > 0) {
      by_number[key][rank] = fmt::format("SeqNum={}, {}", fact->number, call);
      members[key].insert(fact->who.member < 0 ? rank : fact->who.member);
    }
  }
  for (const auto& [key, calls] : by_number) {
    // Two ranks with one number within their group are in different groups.
    if (auto fault = members[key].size() == calls.size() ? blame_minority(calls, roster.world()) : std::nullopt) {
      return fault;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<CallFault> find_logged_disagreement(const Facts& facts, const Roster& roster) {
  auto fault = compare_fingerprints(facts, roster);
  fault = fault ? fault : compare_timeouts(facts, roster);
  const auto witness = std::ranges::find_if(facts, [&](const Fact& fact) {
    return fact.meaning == Meaning::kCalled || fact.meaning == Meaning::kDisagreed ||
           (fault && fact.meaning == Meaning::kWaitedIn);
  });
  if (witness == facts.end()) {
    return std::nullopt;
  }
  if (!fault) {
    const int rank = roster.rank_of(witness->who);
    const std::string noticed =
        fmt::format("by {}: {}", rank < 0 ? "a rank" : report::describe_ranks({rank}), witness->text);
    fault = {{.cause = report::Cause::kCollective,
              .summary = "the ranks' calls disagree",
              .details = {{"noticed", noticed}}}};
  }
  fault->time = static_cast<double>(witness->place.order);
  return fault;
}

std::map<int, Wait> find_logged_waits(const Facts& facts, const Roster& roster) {
  const FactsByRank waited = first_of_each_rank(facts, Meaning::kWaitedIn, roster);
  const FactsByRank enqueued = first_of_each_rank(facts, Meaning::kEnqueued, roster);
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
      } else if (!group.empty() || fact->who.member == rank) {
        constexpr size_t kMostAwaited = 256;
        entry->second.resize(std::min(entry->second.size(), kMostAwaited));
        entry->second.push_back(other->first);
      }
    }
    waits[rank] = {.call = fmt::format("call #{} ({})", fact->number, fact->text), .awaited = entry->second};
  }
  for (const auto& [rank, fact] : first_of_each_rank(facts, Meaning::kAbsent, roster)) {
    Wait& wait = waits.try_emplace(rank, Wait{.call = "a monitored barrier"}).first->second;
    for (const int member : fact->ranks) {
      if (const int absent = roster.rank_of({.member = member}); absent >= 0) {
        wait.awaited.push_back(absent);
      }
    }
  }
  return waits;
}

}  // namespace rankwise::failure
