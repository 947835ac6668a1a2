#pragma once

#include <map>
#include <optional>

#include "failure/logs/rank_resolver.hpp"

// What backends' messages say of the collectives that ranks made.
namespace rankwise::failure {

/// A `collective` fault if ranks made different calls at one point. The minority is blamed. In a tie all ranks are, but
/// only if every rank's call is known.
std::optional<CallFault> find_logged_disagreement(const Facts& facts, const RankResolver& resolver);

/// By rank, the call that it waited in and the ranks that never joined it.
std::map<int, Wait> find_logged_waits(const Facts& facts, const RankResolver& resolver);

}  // namespace rankwise::failure
