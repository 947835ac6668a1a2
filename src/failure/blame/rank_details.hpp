#pragma once

#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"

// What all findings about a failed job read from a rank's story, and how they show it.
namespace rankwise::failure {

/// It exited with status 0.
bool has_finished(const RankStatus& story);

/// It failed because of another rank: it lost a peer, or gave up waiting for one.
bool is_victim(const RankStatus& story);

std::vector<int> ranks_in(const std::vector<const RankStatus*>& stories);

/// The innermost Python frame that is the program's own rather than a library's, or else the innermost of any kind.
std::string place_of(const RankStatus& story);

/// Adds the rank's stacks, or where it has none its last lines, cut to fit a screen.
void add_whereabouts(const RankStatus& story, report::Finding& finding);

/// Adds the ranks, other than the finding's and the `excepted`, that lost a peer or were ended by the launcher.
void add_victims(const JobStatus& job, const std::vector<int>& excepted, report::Finding& finding);

}  // namespace rankwise::failure
