#include "check/replay/initial_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

class InitialDraws {
 public:
  bool contains(const RankLog& log, const std::string& print) {
    const auto [place, is_new] = by_log_.try_emplace(&log);
    if (const auto found = log.facts.find(facts::kInitialDraws); is_new && found != log.facts.end()) {
      std::istringstream words(found->second);
      place->second = {std::istream_iterator<std::string>(words), {}};
    }
    return place->second.contains(print);
  }

 private:
  std::map<const RankLog*, std::set<std::string>> by_log_;
};

bool has_other_values(const tensor::Distance& distance) { return distance.error2 > 0 || distance.non_finite > 0; }

bool is_drawn_apart(const TensorPair& pair, InitialDraws& draws) {
  const RecordedTensor& reference = pair.reference.terms.front();
  const bool has_right_shard =
      std::ranges::any_of(pair.shards, [](const Shard& shard) { return !has_other_values(shard.distance); });
  // A shard that a rank has received from another has no origin of its own.
  bool has_origin = false;
  for (const Shard& shard : pair.shards) {
    const RecordedTensor& actual = shard.value.terms.front();
    const std::string& origin = actual.event->origin;
    has_origin |= !origin.empty();
    if (has_other_values(shard.distance) && draws.contains(*actual.log, reference.event->origin) &&
        (has_right_shard || draws.contains(*reference.log, origin))) {
      return false;
    }
    if (has_other_values(shard.distance) && origin.empty() && has_right_shard) {
      return false;
    }
  }
  return has_origin && !reference.event->origin.empty() && pair.total.non_finite == 0 &&
         pair.copies().size() == pair.shards.size();
}

report::Finding warning_at(const TensorPair& pair, Cause cause, std::string summary, std::vector<int> ranks) {
  return {.cause = cause,
          .ranks = std::move(ranks),
          .step = 0,
          .phase = Phase::kInit,
          .name = pair.name,
          .shape = pair.reference.shape,
          .summary = std::move(summary)};
}

std::optional<report::Finding> find_repeated_shard(const TensorPair& pair) {
  for (auto shard = pair.shards.begin(); shard != pair.shards.end(); ++shard) {
    const auto same = std::ranges::find(pair.shards.begin(), shard, shard->value.identity(),
                                        [](const Shard& other) { return other.value.identity(); });
    if (same != shard && same->spans != shard->spans) {
      report::Finding warning = warning_at(
          pair, Cause::kSameDraws,
          fmt::format("its shard has the same random values as that of rank {}", same->ranks.front()), shard->ranks);
      warning.details.push_back({"advice", "draw the whole weight and keep a part, or seed each shard apart"});
      return warning;
    }
  }
  return std::nullopt;
}

// Ranks that number their own layers or experts from 0, and draw them from one seed, all get the same ones.
std::optional<report::Finding> find_repeated_layer(const Comparison& comparison) {
  std::map<std::string, const TensorPair*> right_ones;  // By their values.
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.is_initial_weight() && !pair.shards.empty() && !has_other_values(pair.total)) {
      right_ones.try_emplace(pair.shards.front().value.identity(), &pair);
    }
  }
  for (const TensorPair& pair : comparison.pairs) {
    if (!pair.is_initial_weight() || pair.alignment != Alignment::kGuessed || !has_other_values(pair.total)) {
      continue;
    }
    const Shard& shard = pair.shards.front();
    if (const auto same = right_ones.find(shard.value.identity()); same != right_ones.end()) {
      report::Finding warning = warning_at(pair, Cause::kSameDraws,
                                           fmt::format("it has the same random values as {} on rank {}",
                                                       same->second->name, same->second->shards.front().ranks.front()),
                                           shard.ranks);
      warning.details.push_back({"advice", "draw all the layers on every rank and keep a part, or seed each apart"});
      return warning;
    }
  }
  return std::nullopt;
}

std::optional<report::Finding> find_other_spread(const TensorPair& pair) {
  const tensor::Distance& total = pair.total;
  const double ratio = std::sqrt((total.expected2 + (2 * total.drift) + total.error2) / total.expected2);
  // A sketch has fewer numbers than its tensor.
  const std::optional<tensor::Sketch> sketch = pair.reference.values().sketch;
  const std::int64_t numbers =
      sketch ? tensor::kSketchSums * std::min(sketch->frame.lines(tensor::Axis::kRows), sketch->frame.whole_columns)
             : tensor::numel_of(pair.reference.shape);
  const double standard_error = 1 / std::sqrt(static_cast<double>(numbers));
  if (!(std::abs(std::log(ratio)) > std::max(tuning::kOtherSpread, tuning::kSpreadErrors * standard_error))) {
    return std::nullopt;
  }
  report::Finding warning = warning_at(
      pair, Cause::kScale, fmt::format("its random values are {:.3g} times as large as in one process", ratio), {});
  warning.details.push_back(
      {"advice", "take the fan-in and the depth from the whole model, not from a shard or a stage"});
  return warning;
}

}  // namespace

bool differ_by_draws_alone(const Comparison& comparison) {
  InitialDraws draws;
  return std::ranges::all_of(comparison.pairs, [&](const TensorPair& pair) {
    return !pair.is_initial_weight() || !has_other_values(pair.total) || is_drawn_apart(pair, draws);
  });
}

std::vector<report::Finding> warnings_on_drawn_weights(const Comparison& comparison) {
  std::vector<report::Finding> warnings;
  for (const auto find : {find_repeated_shard, find_other_spread}) {
    for (const TensorPair& pair : comparison.pairs) {
      if (auto warning = pair.is_initial_weight() && has_other_values(pair.total) ? find(pair) : std::nullopt) {
        warnings.push_back(std::move(*warning));
        break;
      }
    }
  }
  if (auto warning = find_repeated_layer(comparison)) {
    warnings.push_back(std::move(*warning));
  }
  return warnings;
}

}  // namespace rankwise::check
