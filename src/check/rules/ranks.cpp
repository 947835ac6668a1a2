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

double relative_size(const tensor::Distance& error) {
  return error.non_finite > 0 ? HUGE_VAL : ratio_to(std::sqrt(error.error2), std::sqrt(error.expected2));
}

double relative_distance(const Run& run, const TensorEvent& first, const TensorEvent& second) {
  const std::optional<tensor::Distance> distance = distance_between({&run, nullptr, &first}, {&run, nullptr, &second});
  return distance ? relative_size(*distance) : 0;
}

std::vector<std::pair<std::int64_t, double>> sampled_elements(const RecordedTensor& gradient) {
  const tensor::Shape& whole = whole_shape(*gradient.event);
  const std::int64_t stride = own_gradient_stride(tensor::numel_of(whole));
  const StoredValues values = gradient.values();
  std::vector<std::pair<std::int64_t, double>> elements;
  if (values.sketch) {
    for (const auto& [number, local] : values.sketch->frame.sampled(stride)) {
      elements.emplace_back(number, values.sketch->sample.at(elements.size()));
    }
    return elements;
  }
  const tensor::TensorView all = values.some_elements();
  for (const tensor::Span& span : declared_overlap(*gradient.event, TensorEvent{.shape = whole})) {
    for (std::int64_t i = (span.expected + stride - 1) / stride; i * stride < span.expected + span.count; ++i) {
      elements.emplace_back(i, all.at(span.actual + (i * stride) - span.expected));
    }
  }
  return elements;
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
