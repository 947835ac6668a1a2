#pragma once

#include <string>
#include <vector>

#include "blame/story.hpp"

// What all findings about a failed job read from a rank's story, and how they show it.
namespace rankwise {

/// It exited with status 0.
bool has_finished(const RankStory& story);

/// It failed because of another rank: it lost a peer, or gave up waiting for one.
bool is_bereft(const RankStory& story);

std::vector<int> ranks_in(const std::vector<const RankStory*>& stories);

/// The innermost Python frame that is the program's own rather than a library's, or else the innermost of any kind.
std::string place_of(const RankStory& story);

/// Adds the rank's stacks, or where it has none its last lines, cut to fit a screen.
void add_whereabouts(const RankStory& story, Finding& finding);

/// Adds the ranks, other than the finding's and the `excepted`, that lost a peer or were ended by the launcher.
void add_victims(const JobStory& job, const std::vector<int>& excepted, Finding& finding);

}  // namespace rankwise
