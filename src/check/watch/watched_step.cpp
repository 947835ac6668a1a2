#include "check/watch/watched_step.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace rankwise::check {

std::string id_of(const WatchedTensor& tensor) {
  return fmt::format("{} {} {}", tensor.name, tensor.shape, tensor.group);
}

std::vector<RankTensors> WatchedStep::tensors() const {
  std::vector<RankTensors> all;
  std::unordered_map<std::string, size_t> numbers;
  for (const auto& [rank, record] : ranks) {
    for (const WatchedTensor& tensor : record.tensors) {
      const auto [place, is_new] = numbers.try_emplace(id_of(tensor), all.size());
      (is_new ? all.emplace_back() : all[place->second])[rank] = &tensor;
    }
  }
  return all;
}

std::vector<int> ranks_of(const RankTensors& tensors) {
  const auto ranks = tensors | std::views::keys;
  return {ranks.begin(), ranks.end()};
}

report::Finding finding_at(const WatchedTensor& tensor, std::int64_t step, report::Phase phase, report::Cause cause,
                           std::string summary, std::vector<int> ranks) {
  return {.cause = cause,
          .ranks = std::move(ranks),
          .step = static_cast<int>(step),
          .phase = phase,
          .name = tensor.name,
          .shape = tensor.shape,
          .summary = std::move(summary)};
}

void add_first(std::vector<report::Finding> found, std::vector<report::Finding>& to) {
  const auto is_alike = [&](const report::Finding& given) {
    return given.cause == found[0].cause && given.phase == found[0].phase;
  };
  if (found.empty() || std::ranges::any_of(to, is_alike)) {
    return;
  }
  std::vector<std::string> names;
  for (const report::Finding& finding : found) {
    if (std::ranges::count(names, finding.name) == 0) {
      names.push_back(finding.name);
    }
  }
  report::name_the_others(names, found.front());
  to.push_back(std::move(found.front()));
}

}  // namespace rankwise::check
