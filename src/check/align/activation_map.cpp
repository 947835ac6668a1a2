#include "check/align/activation_map.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <random>

#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

using tuning::kProbes;
using tuning::kSameValues;

// One way to map a dimension.
struct Choice {
  IndexMap map;  ///< Empty for the identity.
  bool known = true;
  bool samples = false;
  bool inherited = false;  ///< The split is known from another tensor.
};

// The maps of a sample dimension, which may be merged with another dimension in either order.
std::vector<Choice> sample_choices(std::int64_t size, std::int64_t whole, const SampleMap& sample_map) {
  const std::int64_t count = std::ssize(sample_map.samples);
  if (count == 0 || size % count != 0 || size / count * sample_map.reference_samples != whole) {
    return {};
  }
  const std::int64_t each = size / count;
  IndexMap outer(size);
  IndexMap inner(size);
  for (std::int64_t i = 0; i < size; ++i) {
    const std::int64_t first = sample_map.samples[i / each];
    const std::int64_t second = sample_map.samples[i % count];
    outer[i] = first == kUnmapped ? kUnmapped : (first * each) + (i % each);
    inner[i] = second == kUnmapped ? kUnmapped : (i / count * sample_map.reference_samples) + second;
  }
  if (each == 1) {
    return {{.map = outer, .known = true, .samples = true}};
  }
  return {{.map = outer, .known = false, .samples = true}, {.map = inner, .known = false, .samples = true}};
}

std::vector<Choice> choices_for(std::int64_t size, std::int64_t whole, const SampleMap& sample_map,
                                const std::vector<KnownSplit>& known) {
  std::vector<Choice> choices = sample_choices(size, whole, sample_map);
  if (size == whole) {
    choices.emplace_back();
    return choices;
  }
  for (auto split = known.rbegin(); split != known.rend(); ++split) {
    if (split->whole == whole && std::ssize(split->indices) == size) {
      choices.push_back({.map = split->indices, .inherited = !split->is_declared});
    }
  }
  for (IndexMap& indices : common_splits(size, whole)) {
    if (std::ranges::find(choices, indices, &Choice::map) == choices.end()) {
      choices.push_back({.map = std::move(indices), .known = false});
    }
  }
  return choices;
}

// The relative error on a fixed sample of elements. Values that differ only by a factor score just over kSameValues.
double score_of(const tensor::TensorView& actual, const tensor::TensorView& reference,
                const std::vector<const Choice*>& trial) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): every trial must probe the same elements.
  double error2 = 0;
  double actual2 = 0;
  double reference2 = 0;
  int probes = 0;
  for (int attempt = 0; probes < kProbes && attempt < kProbes * 64; ++attempt) {
    std::int64_t at_actual = 0;
    std::int64_t at_reference = 0;
    for (size_t dim = 0; dim < trial.size() && at_reference != kUnmapped; ++dim) {
      const auto index = static_cast<std::int64_t>(random() % actual.shape[dim]);
      const std::int64_t to = trial[dim]->map.empty() ? index : trial[dim]->map[index];
      at_actual = (at_actual * actual.shape[dim]) + index;
      at_reference = to == kUnmapped ? kUnmapped : (at_reference * reference.shape[dim]) + to;
    }
    if (at_reference != kUnmapped && std::isfinite(actual.at(at_actual)) && std::isfinite(reference.at(at_reference))) {
      error2 += std::pow(actual.at(at_actual) - reference.at(at_reference), 2);
      actual2 += std::pow(actual.at(at_actual), 2);
      reference2 += std::pow(reference.at(at_reference), 2);
      ++probes;
    }
  }
  if (probes == 0 || actual2 == 0 || reference2 == 0) {
    return probes > 0 && error2 == 0 ? 0 : 2;
  }
  const double along = (actual2 + reference2 - error2) / 2;
  const double angle = std::sqrt(std::max(0.0, 1 - (along * along / (actual2 * reference2))));
  return std::min(std::sqrt(error2 / reference2), kSameValues + angle);
}

struct Trial {
  std::vector<const Choice*> choices;
  double score = std::numeric_limits<double>::infinity();
  bool known = false;
  bool samples = false;
  double runner_up = std::numeric_limits<double>::infinity();  ///< The best score of any other trial.

  // Lower is better. Prefer a known split unless the values plainly fit another: the best-fitting split would hide a
  // wrong-shard bug.
  [[nodiscard]] std::pair<int, double> priority() const {
    const std::array tiers{known && score < kSameValues, known && samples, score < kSameValues, known};
    return {static_cast<int>(std::ranges::find(tiers, true) - tiers.begin()), score};
  }
};

Trial best_trial(const tensor::TensorView& actual, const tensor::TensorView& reference,
                 const std::vector<std::vector<Choice>>& choices) {
  Trial best;
  std::vector<size_t> picks(choices.size(), 0);
  for (size_t count = 0; count < tuning::kMaxTrials; ++count) {
    Trial trial;
    for (size_t dim = 0; dim < choices.size(); ++dim) {
      trial.choices.push_back(&choices[dim][picks[dim]]);
    }
    if (const auto uses = std::ranges::count(trial.choices, true, &Choice::samples); uses <= 1) {
      trial.samples = uses == 1;
      trial.known = std::ranges::all_of(trial.choices, &Choice::known);
      trial.score = score_of(actual, reference, trial.choices);
      if (best.choices.empty() || trial.priority() < best.priority()) {
        trial.runner_up = std::min(best.runner_up, best.score);
        best = trial;
      } else {
        best.runner_up = std::min(best.runner_up, trial.score);
      }
    }
    size_t dim = choices.size();
    while (dim > 0 && ++picks[dim - 1] == choices[dim - 1].size()) {
      picks[--dim] = 0;
    }
    if (dim == 0 || (best.score == 0 && best.known)) {
      break;
    }
  }
  return best;
}

// Matches rows that a mixture-of-experts router has sent to this rank in its own order.
std::optional<ActivationMap> match_routed_rows(const tensor::TensorView& actual, const tensor::TensorView& reference) {
  if (actual.shape.size() != 2 || !agree_except(actual.shape, reference.shape, 0)) {
    return std::nullopt;
  }
  IndexMap rows(actual.shape[0], kUnmapped);
  match_nearly(actual, {reference}, 0, rows);
  if (count_mapped(rows) * 2 < std::min(actual.shape[0], reference.shape[0])) {
    return std::nullopt;
  }
  return ActivationMap{.maps = {rows, {}},
                       .spans = spans_of(actual.shape, reference.shape, {rows, {}}),
                       .alignment = Alignment::kProved};
}

Alignment alignment_of(const Trial& best, std::int64_t elements) {
  if (best.known) {
    const auto is_declared = [](const Choice* choice) { return !choice->samples && !choice->inherited; };
    return std::ranges::all_of(best.choices, is_declared) ? Alignment::kDeclared : Alignment::kProved;
  }
  // A score of kSameValues or more is that much plus an angle. The angles alone can prove a scaled tensor.
  const auto residual = [&](double score) {
    return best.score < kSameValues ? score : std::max(0.0, score - kSameValues);
  };
  const bool is_unique = residual(best.runner_up) > tuning::kProofRatio * residual(best.score);
  return best.score < tuning::kRelatedValues && is_unique && elements >= tuning::kMinElementsForProof
             ? Alignment::kProved
             : Alignment::kGuessed;
}

}  // namespace

std::optional<ActivationMap> align_activation(const tensor::TensorView& actual, const tensor::TensorView& reference,
                                              const SampleMap& sample_map, std::vector<KnownSplit>& known) {
  if (actual.shape.size() != reference.shape.size() || actual.numel() == 0 || reference.numel() == 0) {
    return std::nullopt;
  }
  std::vector<std::vector<Choice>> choices;
  for (size_t dim = 0; dim < actual.shape.size(); ++dim) {
    choices.push_back(choices_for(actual.shape[dim], reference.shape[dim], sample_map, known));
    if (choices.back().empty()) {
      return match_routed_rows(actual, reference);
    }
  }
  const Trial best = best_trial(actual, reference, choices);
  if (auto rows = best.score < kSameValues ? std::nullopt : match_routed_rows(actual, reference);
      rows && !best.samples) {
    return rows;
  }
  if (best.choices.size() != choices.size()) {
    return std::nullopt;
  }
  std::vector<IndexMap> maps;
  for (size_t dim = 0; dim < choices.size(); ++dim) {
    const Choice& choice = *best.choices[dim];
    maps.push_back(choice.map);
    if (!choice.known && !choice.samples && best.score < kSameValues && actual.numel() >= kProbes) {
      known.push_back({.indices = choice.map, .whole = reference.shape[dim]});
    }
  }

  return ActivationMap{.maps = maps,
                       .spans = spans_of(actual.shape, reference.shape, maps),
                       .alignment = alignment_of(best, actual.numel()),
                       .is_ambiguous = best.score >= kSameValues && best.runner_up < kSameValues &&
                                       std::ranges::any_of(best.choices, &Choice::inherited),
                       .per_batch = !sample_map.samples.empty() && !best.samples};
}

std::optional<ActivationMap> align_activation(const RecordedTensor& actual, const RecordedTensor& reference,
                                              const SampleMap& sample_map, std::vector<KnownSplit>& known,
                                              bool& needs_whole) {
  const tensor::Shape& shape = actual.event->shape;
  const tensor::Shape& whole = reference.event->shape;
  if (shape.size() != whole.size() || tensor::numel_of(shape) == 0 || tensor::numel_of(whole) == 0) {
    return std::nullopt;
  }
  std::optional<LineForm> form = LineForm::of(actual, reference, tensor::Axis::kRows);
  // As many samples in another order change the rows' keys, and nothing in the shapes.
  const bool is_reordered =
      std::ssize(sample_map.samples) == sample_map.reference_samples && !std::ranges::is_sorted(sample_map.samples);
  form = form || is_reordered ? form : LineForm::of(actual, reference, tensor::Axis::kColumns);
  for (size_t dim = 0; form && dim < shape.size(); ++dim) {
    form = form->has_dim(dim) || shape[dim] == whole[dim] ? form : std::nullopt;
  }
  std::optional<ActivationMap> map =
      form ? align_activation(form->sums(actual), form->sums(reference), sample_map, known) : std::nullopt;
  // A few sums prove less than all the values.
  needs_whole = !form || (!form->is_whole() && (!map || map->alignment == Alignment::kGuessed));
  if (map && form && !form->is_whole()) {
    std::vector<IndexMap> maps(shape.size());
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      maps[dim] = form->has_dim(dim) ? map->maps[form->place_of(dim)] : IndexMap{};
    }
    map->spans = spans_of(shape, whole, maps);
    map->maps = std::move(maps);
  }
  return map;
}

}  // namespace rankwise::check
