#include "check/align/shared_lines.hpp"

#include <algorithm>

namespace rankwise::check {
namespace {

using Distances = std::vector<tensor::Distance>;

double error_of(const std::optional<Distances>& distances) {
  tensor::Distance total{.error2 = distances ? 0 : HUGE_VAL};
  std::ranges::for_each(distances.value_or(Distances{}), [&](const tensor::Distance& each) { total += each; });
  return total.non_finite > 0 ? HUGE_VAL : total.error2;
}

// The lines are made up of the best copy of each shard. Another copy is further off by its distance from that one.
std::optional<Distances> by_shared_lines(const TensorPair& pair, const tensor::Sketch& reference) {
  std::vector<tensor::SketchPart> parts;
  std::ranges::transform(pair.shards, std::back_inserter(parts),
                         [&](const Shard& shard) { return part_of(shard, reference); });
  const auto number_of = [&](const Shard* shard) { return static_cast<size_t>(shard - pair.shards.data()); };
  const std::vector<Shards> groups = pair.copies();
  std::vector<const tensor::SketchPart*> chosen;
  std::ranges::transform(groups, std::back_inserter(chosen),
                         [&](const Shards& copies) { return &parts[number_of(copies[0])]; });
  std::optional<Distances> best = tensor::shared_distances(chosen, reference);
  for (size_t group = 0; best && group < groups.size(); ++group) {
    for (size_t copy = 1; copy < groups[group].size(); ++copy) {
      const tensor::SketchPart* before = std::exchange(chosen[group], &parts[number_of(groups[group][copy])]);
      if (std::optional<Distances> trial = tensor::shared_distances(chosen, reference);
          error_of(trial) < error_of(best)) {
        best = std::move(trial);
      } else {
        chosen[group] = before;
      }
    }
  }
  Distances distances(pair.shards.size());
  for (size_t group = 0; best && group < groups.size(); ++group) {
    const Shard& nearest = pair.shards[chosen[group] - parts.data()];
    for (const Shard* copy : groups[group]) {
      std::optional<tensor::Distance> further =
          copy == &nearest ? tensor::Distance{} : distance_between_copies(*copy, nearest);
      if (!further) {
        return std::nullopt;
      }
      further->count = further->expected_non_finite = 0;
      further->expected2 = further->row_expected2 = 0;
      distances[number_of(copy)] = (*further += (*best)[group]);
    }
  }
  return best ? std::optional(distances) : std::nullopt;
}

}  // namespace

tensor::SketchPart part_of(const Shard& shard, const tensor::Sketch& reference) {
  const StoredValues values = shard.value.values();
  if (values.whole) {
    return tensor::part_of(*values.whole, reference, shard.spans);
  }
  return values.sketch ? tensor::part_of(*values.sketch, reference, shard.spans)
                       : tensor::SketchPart{.elements = count_covered(shard.spans)};
}

std::optional<Distances> distances_of_shards(const TensorPair& pair, const StoredValues& reference) {
  Distances distances;
  for (const Shard& shard : pair.shards) {
    const std::optional<tensor::Distance> own = distance_over(shard.value.values(), reference, shard.spans);
    if (!own) {
      return reference.sketch ? by_shared_lines(pair, *reference.sketch) : std::nullopt;
    }
    distances.push_back(*own);
  }
  // Shards of columns show their own errors, but only together those of the rows.
  const auto lacks_rows = [](const tensor::Distance& each) { return each.row_expected2 == 0 && each.expected2 > 0; };
  const std::optional<Distances> shared = reference.sketch && std::ranges::any_of(distances, lacks_rows)
                                              ? by_shared_lines(pair, *reference.sketch)
                                              : std::nullopt;
  for (size_t i = 0; shared && i < distances.size(); ++i) {
    distances[i].row_error2 = std::min((*shared)[i].row_error2, distances[i].error2);
    distances[i].row_expected2 = (*shared)[i].row_expected2;
  }
  return distances;
}

}  // namespace rankwise::check
