#include "check/rules/ranks.hpp"

#include <algorithm>

namespace rankwise::check {

bool is_pipeline(const Run& run) {
  std::map<std::string, std::set<int>> returned_by;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent* event : log.with_role(Role::kOutput)) {
      returned_by[event->hash].insert(log.rank);
    }
  }
  return std::ranges::any_of(run.ranks, [&](const RankLog& log) {
    return std::ranges::any_of(log.with_role(Role::kInput), [&](const TensorEvent* event) {
      const auto found = returned_by.find(event->hash);
      return found != returned_by.end() && !found->second.contains(log.rank);
    });
  });
}

double relative_distance(const Run& run, const TensorEvent& first, const TensorEvent& second) {
  if (first.hash == second.hash) {
    return 0;
  }
  const tensor::Distance distance = tensor::distance(run.open(first), run.open(second));
  return distance.non_finite > 0 ? HUGE_VAL : ratio_to(std::sqrt(distance.error2), std::sqrt(distance.expected2));
}

std::vector<int> minority_of(const std::map<int, std::string>& value_by_rank) {
  std::map<std::string, int> counts;
  std::ranges::for_each(value_by_rank, [&](const auto& entry) { ++counts[entry.second]; });
  const auto usual =
      std::ranges::max_element(value_by_rank, {}, [&](const auto& entry) { return counts[entry.second]; });
  std::vector<int> ranks;
  for (const auto& [rank, value] : value_by_rank) {
    if (value != usual->second) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

report::Finding finding_in(const RankLog& log, const TensorEvent& event, Phase phase, Cause cause, std::string summary,
                           std::vector<int> ranks) {
  const bool is_model = event.name.empty() && event.model >= 0 && event.model < std::ssize(log.model_types);
  return {.cause = cause,
          .ranks = std::move(ranks),
          .step = log.step_of(event.iteration),
          .phase = phase,
          .name = is_model ? log.model_types[event.model] : event.name,
          .shape = whole_shape(event),
          .summary = std::move(summary)};
}

}  // namespace rankwise::check
