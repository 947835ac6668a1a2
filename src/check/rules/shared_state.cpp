#include <algorithm>

#include "check/align/parameter_layout.hpp"
#include "check/align/tuning.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {

std::vector<report::Finding> find_unequal_state(const Run& run, Role role) {
  std::vector<report::Finding> found;
  // Other ranks may have other layers or experts under one name.
  if (!run.fact(facts::kDataParallel) || run.count_data_groups() != run.world || is_pipeline(run)) {
    return found;
  }
  const RankLog& first = run.ranks.front();
  std::map<std::pair<ModulePath, std::string>, const TensorEvent*> starts;
  for (const TensorEvent* event : first.with_role(role)) {
    const TensorEvent* start = starts.try_emplace({path_of(*event), event->slot}, event).first->second;
    std::vector<int> ranks{first.rank};
    for (auto log = run.ranks.begin() + 1; log != run.ranks.end() && start != event && !event->placement; ++log) {
      const TensorEvent* own_start = log->find(start->key);
      const TensorEvent* own = log->find(event->key);
      if (own_start != nullptr && own_start->hash == start->hash && own != nullptr && own->shape == event->shape &&
          start->shape == event->shape &&
          relative_distance(run, *own, *event) >
              tuning::rule_limit(event->dtype) * relative_distance(run, *start, *event)) {
        ranks.push_back(log->rank);
      }
    }
    if (ranks.size() > 1 && std::ranges::count(found, event->name, &report::Finding::name) == 0) {
      report::Finding& finding = found.emplace_back(finding_in(
          first, *event, Phase::kState, Cause::kReplicas, "the ranks' copies began equal, and now disagree", ranks));
      finding.step = first.step_of(event->iteration - 1);
      finding.model = event->slot;
    }
  }
  return found;
}

}  // namespace rankwise::check
