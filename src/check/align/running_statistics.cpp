#include "check/align/running_statistics.hpp"

#include <algorithm>

#include "base/integers.hpp"
#include "check/align/comparison.hpp"
#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

bool is_averaged(const Comparison& comparison, const RecordedTensor& statistic) {
  const auto has_it = [&](const RankLog& log) {
    const TensorEvent* copy = log.find(statistic.event->key);
    return copy != nullptr && copy->hash == statistic.event->hash;
  };
  if (!tensor::is_floating(statistic.event->dtype) || !std::ranges::all_of(comparison.actual->ranks, has_it)) {
    return false;
  }
  const std::optional<RecordedTensor> expected = statistic.find_in(*comparison.reference, 0);
  const tensor::Distance error = expected ? tensor::distance(statistic.open(), expected->open()) : tensor::Distance{};
  return !expected || error.error2 > std::pow(tuning::tolerance(statistic.event->dtype), 2) * error.expected2;
}

}  // namespace

RunningStatistics::RunningStatistics(const Comparison& comparison) : comparison_(comparison) {
  const RankLog& first = comparison.actual->ranks.front();
  for (const TensorEvent* event : first.with_role(Role::kStatistics)) {
    if (event->iteration > 0 && !averaged_ && is_averaged(comparison, {comparison.actual, &first, event})) {
      averaged_ = event->iteration;
    }
    if (const std::string model = first.detail_of(facts::kNumberOfModel + event->slot);
        event->iteration > 0 && !model.empty()) {
      kept_models_.insert(base::leading_integer(model));
    }
  }
}

bool RunningStatistics::are_own_in(const Pass& pass) const {
  const CallEvent& root = pass.root();
  const auto is_training_call = [&](const CallEvent& call) {
    return call.batch_statistics && (call.model == root.model || kept_models_.contains(root.model)) &&
           call.id < root.id;
  };
  const bool differs = pass.log != comparison_.actual->ranks.data() || (averaged_ && root.iteration >= *averaged_);
  return !pass.is_trained() && !comparison_.layout.paired && differs &&
         std::ranges::any_of(pass.log->calls, is_training_call) &&
         std::ranges::none_of(pass.calls, [](const ModuleCall& call) { return call.event->batch_statistics; });
}

}  // namespace rankwise::check
