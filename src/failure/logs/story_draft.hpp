#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "failure/blame/rank_status.hpp"
#include "failure/logs/fact.hpp"
#include "failure/logs/roster.hpp"

namespace rankwise::failure {

inline bool has_own_complaint(const RankStatus& story) {
  return story.error && story.error->kind < RankError::Kind::kLostPeer;
}

inline bool died_of(const RankStatus& story, int signal) {
  return story.end == RankStatus::End::kSignalled && story.status == signal;
}

/// The ranks' stories while they are put together. A process whose rank is unknown gets a negative one.
struct StoryDraft {
  RankStatus& status_of_exit(int rank) { return stories.try_emplace(rank, RankStatus{.rank = rank}).first->second; }

  RankStatus& unnamed() { return status_of_exit(std::min(stories.empty() ? 0 : stories.begin()->first, 0) - 1); }

  template <typename Test>
  std::vector<RankStatus*> those(const Test& test) {
    std::vector<RankStatus*> chosen;
    for (auto& [rank, story] : stories) {
      if (test(story)) {
        chosen.push_back(&story);
      }
    }
    return chosen;
  }

  void set_complaint(RankStatus& story, const Fact& fact) {
    story.error = {fact.kind, fact.text, fact.stack.empty() ? "" : fact.stack.front(), fact.stack,
                   static_cast<double>(fact.place.order)};
    origins[story.rank] = &fact;
  }

  std::map<int, RankStatus> stories;
  std::map<int, const Fact*> origins;  ///< The fact that says most of each rank's failure.
};

/// Marks the ranks that only waited for another, or lost it, although their words do not say so.
void mark_bystanders(const Facts& facts, const Roster& roster, StoryDraft& draft);

}  // namespace rankwise::failure
