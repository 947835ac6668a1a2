#pragma once

#include <map>

#include "failure/logs/rank_resolver.hpp"

// Builds the status of a job's ranks from the facts in its logs.
namespace rankwise::failure {

struct LoggedStatus {
  JobStatus job{};                       ///< A process whose rank is unknown gets a negative one.
  std::map<int, const Fact*> origins{};  ///< By rank, the fact that best describes its failure.
};

/// `facts` are those of one attempt at a job or a test, in order of appearance. `is_excerpt` says that the log's
/// beginning is missing, so that a rank's silence shows nothing.
LoggedStatus status_from_facts(const Facts& facts, bool is_excerpt);

// Two of its steps, in logged_calls.cpp, read what backends' messages say of the collectives that ranks made.

/// A `collective` fault if ranks made different calls at one point. The minority is blamed. In a tie all ranks are, but
/// only if every rank's call is known.
std::optional<CallFault> find_logged_disagreement(const Facts& facts, const RankResolver& resolver);

/// By rank, the call that it waited in and the ranks that never joined it.
std::map<int, Wait> find_logged_waits(const Facts& facts, const RankResolver& resolver);

}  // namespace rankwise::failure
