#pragma once

#include <map>

#include "check/rules/rules.hpp"
#include "check/steps/step_record.hpp"

// One step of one optimizer on all its ranks, as the rules for a whole job see it.
namespace rankwise::check {

/// The ranks' tensors of one name, shape and declared group.
using RankTensors = std::map<int, const WatchedTensor*>;

struct WatchedStep {
  std::int64_t number = 0;
  std::map<int, StepRecord> ranks;
  bool is_complete = true;  ///< Every rank that has this optimizer has a record.

  /// In the order of the parameters.
  [[nodiscard]] std::vector<RankTensors> tensors() const;
};

/// Tells apart the tensors of one optimizer.
std::string id_of(const WatchedTensor& tensor);

std::vector<int> ranks_of(const RankTensors& tensors);

report::Finding finding_at(const WatchedTensor& tensor, std::int64_t step, report::Phase phase, report::Cause cause,
                           std::string summary, std::vector<int> ranks);

/// Adds the first of `found`, which are of one step, with the names of the others. Does nothing if `to` has one
/// of the same cause and phase.
void add_first(std::vector<report::Finding> found, std::vector<report::Finding>& to);

}  // namespace rankwise::check
