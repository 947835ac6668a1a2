#pragma once

#include <optional>
#include <string>
#include <vector>

#include "check/driver/trace_comparison.hpp"
#include "failure/blame/rank_status.hpp"

// Merges what a run's collectives have shown with the judgement on its tensors.
namespace rankwise::check {

/// What the collectives showed in a run that reached its end.
struct Watched {
  std::optional<failure::CallFault> fault;
  std::vector<std::string> notes;
  std::optional<double> last_exchange;  ///< As CallAudit::last_exchange.
};

/// Whether the fault in the collectives came before the first wrong tensor, and so counts as its cause. A race never
/// does: a repeat that waits for every collective decides that.
bool explains(const Watched& watched, const Judgement& judgement);

/// Makes the fault the first finding's cause if it explains that, and otherwise a finding of its own. A run with a
/// fault in its collectives never passes.
void add_watched(const Watched& watched, Side side, Judgement& judgement);

}  // namespace rankwise::check
