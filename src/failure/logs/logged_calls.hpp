#pragma once

#include <map>
#include <optional>

#include "failure/logs/fact.hpp"
#include "failure/logs/roster.hpp"

// What backends' messages say of the collectives that ranks made.
namespace rankwise::failure {

/// A `collective` fault if ranks made different calls at one point. The minority is blamed, and both of two ranks.
std::optional<CallFault> find_logged_disagreement(const Facts& facts, const Roster& roster);

/// By rank, the call that it waited in and the ranks that never joined it.
std::map<int, Wait> find_logged_waits(const Facts& facts, const Roster& roster);

}  // namespace rankwise::failure
