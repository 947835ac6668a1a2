#pragma once

#include <optional>
#include <string>
#include <vector>

#include "check/judge/verdict.hpp"
#include "failure/blame/rank_status.hpp"

namespace rankwise::check {

/// What the collectives of a run that reached its end have shown.
struct Watched {
  std::optional<failure::CallFault> fault;
  std::vector<std::string> notes;
  std::optional<double> last_exchange;  ///< As CallAudit::last_exchange.
};

/// Whether the fault is proven to have come before the first wrong tensor, and so is taken for its cause. A race is
/// not: a repeat with every call waited for decides that.
bool explains(const Watched& watched, const Judgement& judgement);

/// Gives the first finding its cause where the fault explains it, and otherwise adds the fault as a finding of its own.
/// A run with a fault never passes. `run` is "actual" or "reference".
void add_watched(const Watched& watched, const std::string& run, Judgement& judgement);

}  // namespace rankwise::check
