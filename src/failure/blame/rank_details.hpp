#pragma once

#include <algorithm>

#include "failure/blame/rank_status.hpp"

// Questions about a rank's status, and the details that every finding about a failed job shows.
namespace rankwise::failure {

/// Whether the rank exited with status 0.
bool has_finished(const RankStatus& status);

/// Whether the rank died of a signal, or exited with another status than 0.
bool has_ended_badly(const RankStatus& status);

/// Whether the rank failed because of another: it lost a peer, or gave up waiting for one.
bool is_victim(const RankStatus& status);

std::vector<int> ranks_in(const std::vector<const RankStatus*>& statuses);

inline bool mentions(std::string_view text, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(phrases, [&](std::string_view phrase) { return text.find(phrase) != text.npos; });
}

/// Makes messages equal that differ only in numbers, such as a rank or a step.
inline std::string without_digits(std::string text) {
  std::erase_if(text, [](char c) { return c >= '0' && c <= '9'; });
  return text;
}

/// The innermost Python frame that is the program's own rather than a library's, or else the innermost of any kind.
std::string place_of(const RankStatus& status);

/// Adds the rank's stacks and its last lines of output, cut to fit a screen.
void add_stack_details(const RankStatus& status, report::Finding& finding);

/// Adds the ranks, other than the finding's and the `excluded`, that lost a peer or were ended by the launcher.
void add_victims(const JobStatus& job, const std::vector<int>& excluded, report::Finding& finding);

}  // namespace rankwise::failure
