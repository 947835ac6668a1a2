#include "failure/logs/roster.hpp"

#include <algorithm>

#include "failure/logs/line_grammar.hpp"

namespace rankwise::failure {

Roster::Roster(const Facts& facts) {
  std::map<std::pair<size_t, std::int64_t>, std::set<std::int64_t>> children;
  std::set<int> started;
  for (const Fact& fact : facts) {
    const Who& who = fact.who;
    const bool from_launcher = fact.meaning == Meaning::kFirstEnded || fact.meaning == Meaning::kStopped;
    tasks_are_launchers_ |= from_launcher || fact.meaning == Meaning::kListed || who.local >= 0;
    if (fact.meaning == Meaning::kIdentity && fact.number <= kMostRanks) {
      world_ = std::max(world_, static_cast<int>(fact.number));
    }
    if (fact.meaning == Meaning::kIdentity && std::max(who.rank, who.local) >= 0) {
      started.insert(std::max(who.rank, who.local));
    }
    if (from_launcher) {
      children[{who.host, fact.writer}].insert(who.pid);
    }
    if (who.rank >= 0) {
      seen_.insert(who.rank);
      tasks_are_launchers_ |= who.label >= 0 && who.label != who.rank;
      members_are_ranks_ &= who.member < 0 || who.member == who.rank;
      if (who.local >= 0 && who.local <= who.rank) {
        first_ranks_[who.host].insert(who.rank - who.local);
      }
    }
  }
  launchers_ = static_cast<int>(children.size());
  if (world_ == 0 && started.size() > 1 && *started.rbegin() + 1 == std::ssize(started)) {
    world_ = *started.rbegin() + 1;
  }
  for (const auto& [launcher, pids] : children) {
    per_host_ = std::max(per_host_, static_cast<int>(pids.size()));
  }
  // A rank that is stated outranks one that is worked out.
  for (const bool stated : {true, false}) {
    for (const Fact& fact : facts) {
      if (const int rank = rank_of(fact.who); fact.who.pid >= 0 && rank >= 0 && (fact.who.rank >= 0) == stated) {
        by_pid_[fact.who.pid].emplace(fact.who.host, rank);
      }
    }
  }
  int placed = 0;
  for (const Fact& fact : facts) {
    constexpr int kMostLaunchers = 512;
    if (fact.meaning == Meaning::kFirstEnded && placed++ < kMostLaunchers) {
      place_stopped(facts, fact);
    }
  }
}

int Roster::rank_of(const Who& who) const {
  if (who.rank >= 0) {
    return who.rank;
  }
  if (const auto hosts = by_pid_.find(who.pid); hosts != by_pid_.end()) {
    if (const auto found = hosts->second.find(who.host); found != hosts->second.end()) {
      return found->second;
    }
    // Containers on different hosts hand out the same ids.
    if (hosts->second.size() == 1 && launchers_ <= 1) {
      return hosts->second.begin()->second;
    }
  }
  if (who.local >= 0) {
    return rank_of_local(who);
  }
  if (who.label >= 0 && !tasks_are_launchers_) {
    return who.label;
  }
  return members_are_ranks_ ? who.member : -1;
}

int Roster::rank_of_local(const Who& who) const {
  if (const auto firsts = first_ranks_.find(who.host); firsts != first_ranks_.end()) {
    return firsts->second.size() == 1 && (launchers_ <= 1 || first_ranks_.size() > 1)
               ? *firsts->second.begin() + who.local
               : -1;
  }
  if (launchers_ > 1) {
    return -1;
  }
  const bool is_one_of_several = per_host_ > std::max(who.local, 1) && !seen_.empty() && *seen_.begin() > per_host_;
  if (!is_one_of_several) {
    return who.local;
  }
  const int host = *seen_.begin() / per_host_;
  return *seen_.rbegin() / per_host_ == host ? host * per_host_ + who.local : -1;
}

// torchrun starts its workers in order of rank, so their ids rise with it, and most often by one.
void Roster::place_stopped(const Facts& facts, const Fact& first) {
  const int first_rank = rank_of(first.who);
  if (first_rank < first.who.local) {
    return;
  }
  const int base = first_rank - first.who.local;
  std::map<std::int64_t, int> locals{{first.who.pid, first.who.local}};
  bool is_summarised = false;
  bool has_stopped = false;
  for (const Fact& fact : facts) {
    if (fact.who.host == first.who.host && fact.meaning == Meaning::kStopped && fact.writer == first.writer) {
      locals.emplace(fact.who.pid, -1);
      has_stopped = true;
    } else if (fact.meaning == Meaning::kListed && fact.who.rank - fact.who.local == base) {
      locals[fact.who.pid] = fact.who.local;
      is_summarised |= fact.who.pid == first.who.pid;
    }
  }
  const int count = static_cast<int>(locals.size());
  const auto place = [&](const auto& local_of) {
    std::map<std::int64_t, int> placed;
    for (const auto& [pid, known] : locals) {
      const std::int64_t local = local_of(pid, known, static_cast<int>(placed.size()));
      if (local < 0 || local > count || (known >= 0 && known != local)) {
        return false;
      }
      placed[pid] = static_cast<int>(local);
    }
    locals = std::move(placed);
    return true;
  };
  const bool is_placed = place([](std::int64_t, int known, int) { return known; }) ||
                         place([&](std::int64_t pid, int, int) { return first.who.local + (pid - first.who.pid); }) ||
                         (world_ % count == 0 && place([](std::int64_t, int, int index) { return index; }));
  if (!is_placed) {
    return;
  }
  std::set<int> present;
  for (const auto& [pid, local] : locals) {
    by_pid_[pid].emplace(first.who.host, base + local);
    present.insert(local);
  }
  // An excerpt may have lost the lines that name the stopped ranks, and then being unnamed shows nothing.
  const bool had_timeouts = std::ranges::count(facts, RankError::Kind::kTimeout, &Fact::kind) > 0;
  const bool lacks_one = *present.rbegin() == count || (base == 0 && world_ == count + 1 && launchers_ == 1);
  if (is_summarised && lacks_one && (has_stopped || !had_timeouts)) {
    for (int local = 0; local <= count; ++local) {
      if (!present.contains(local)) {
        departed_.insert(base + local);
      }
    }
  }
}

}  // namespace rankwise::failure
