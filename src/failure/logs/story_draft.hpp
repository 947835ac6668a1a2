#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "blame/story.hpp"
#include "triage/fact.hpp"
#include "triage/roster.hpp"

namespace rankwise {

inline bool has_own_complaint(const RankStory& story) {
  return story.complaint && story.complaint->kind < Complaint::Kind::kLostPeer;
}

inline bool died_of(const RankStory& story, int signal) {
  return story.end == RankStory::End::kSignalled && story.status == signal;
}

/// The ranks' stories while they are put together. A process whose rank is unknown gets a negative one.
struct StoryDraft {
  RankStory& story_of(int rank) { return stories.try_emplace(rank, RankStory{.rank = rank}).first->second; }

  RankStory& unnamed() { return story_of(std::min(stories.empty() ? 0 : stories.begin()->first, 0) - 1); }

  template <typename Test>
  std::vector<RankStory*> those(const Test& test) {
    std::vector<RankStory*> chosen;
    for (auto& [rank, story] : stories) {
      if (test(story)) {
        chosen.push_back(&story);
      }
    }
    return chosen;
  }

  void set_complaint(RankStory& story, const Fact& fact) {
    story.complaint = {fact.kind, fact.text, fact.stack.empty() ? "" : fact.stack.front(), fact.stack,
                       static_cast<double>(fact.place.order)};
    origins[story.rank] = &fact;
  }

  std::map<int, RankStory> stories;
  std::map<int, const Fact*> origins;  ///< The fact that says most of each rank's failure.
};

/// Marks the ranks that only waited for another, or lost it, although their words do not say so.
void mark_bystanders(const Facts& facts, const Roster& roster, StoryDraft& draft);

}  // namespace rankwise
