#include "check/align/shard_finder.hpp"

#include <algorithm>

#include "check/align/flat_search.hpp"
#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

struct SplitShard {
  const LocalParameter* parameter;
  ShardMap* mapping;
};

// Of two ranks that hold the same slices, the one that by rank order should hold the missing slices instead.
SplitShard* find_duplicate(std::vector<SplitShard>& shards, std::int64_t first_missing) {
  for (auto later = shards.begin(); later != shards.end(); ++later) {
    const IndexMap& indices = later->mapping->indices;
    const auto earlier =
        std::find_if(shards.begin(), later, [&](const SplitShard& other) { return other.mapping->indices == indices; });
    if (earlier != later && count_mapped(indices) > 0) {
      return first_missing < indices.front() ? &*earlier : &*later;
    }
  }
  return nullptr;
}

// A shard that is a draw of its own is no part of the reference's, though one seed may give both the same numbers.
bool is_own_draw(const TensorEvent& shard, const RecordedTensor& whole) {
  const auto draws = whole.log->facts.find(facts::kInitialDraws);
  return !whole.event->origin.empty() &&
         shard.origin.starts_with(std::to_string(tensor::numel_of(shard.shape)) + ":") &&
         draws != whole.log->facts.end() && draws->second.find(shard.origin) == std::string::npos;
}

}  // namespace

void ShardFinder::set_indices(ShardMap& mapping, const LocalParameter& parameter, IndexMap indices) const {
  const tensor::Shape& shape = parameter.initial.event->shape;
  std::vector<IndexMap> maps(shape.size());
  maps[mapping.dim] = mapping.indices = std::move(indices);
  mapping.spans = spans_of(shape, shape_of(mapping.index), maps);
}

std::optional<ShardMap> ShardFinder::by_placement(const LocalParameter& parameter, size_t index) const {
  const TensorEvent& actual = *parameter.initial.event;
  const TensorEvent& reference = *reference_[index].event;
  // FSDP cannot shard a scalar, so programs give it a dimension first.
  const bool is_scalar = tensor::numel_of(whole_shape(actual)) == 1 && tensor::numel_of(whole_shape(reference)) == 1;
  if (whole_shape(actual) != whole_shape(reference) && !is_scalar) {
    return std::nullopt;
  }
  return ShardMap{.index = index, .spans = declared_overlap(actual, reference)};
}

std::optional<IndexMap> ShardFinder::indices_of_sibling(const LocalParameter& parameter, size_t index,
                                                        const RankLayout& rank) const {
  const ModulePath module = parent_of(path_of(*parameter.initial.event));
  const RecordedTensor& whole = reference_[index];
  for (const LocalParameter& sibling : rank.parameters) {
    if (sibling.initial.event->shape.size() < 2 || parent_of(path_of(*sibling.initial.event)) != module) {
      continue;
    }
    for (const ShardMap& mapping : sibling.mappings) {
      const RecordedTensor& other = reference_[mapping.index];
      if (other.log == whole.log && parent_of(path_of(*other.event)) == parent_of(path_of(*whole.event)) &&
          std::ssize(mapping.indices) == parameter.initial.event->shape[0] && !mapping.indices.empty() &&
          other.event->shape[mapping.dim] == whole.event->shape[0]) {
        return mapping.indices;
      }
    }
  }
  return std::nullopt;
}

std::optional<ShardMap> ShardFinder::by_slices(const LocalParameter& parameter, size_t index, const RankLayout& rank) {
  const tensor::Shape& shape = parameter.initial.event->shape;
  const tensor::Shape& whole = shape_of(index);
  const std::optional<size_t> dim = only_differing_dim(shape, whole);
  if (!dim || whole[*dim] > tuning::kMaxHashedDimension) {
    return std::nullopt;
  }
  ShardMap mapping{.index = index, .dim = *dim};
  // A model that is rebuilt from trained weights has no equal bits to match, so it takes the first model's split.
  for (const LocalParameter& earlier : rank.parameters) {
    const TensorEvent& event = *earlier.initial.event;
    if (event.iteration < parameter.initial.event->iteration && event.name == parameter.initial.event->name &&
        event.shape == shape && earlier.mappings.size() == 1 && !earlier.mappings[0].indices.empty() &&
        shape_of(earlier.mappings[0].index) == whole) {
      set_indices(mapping, parameter, earlier.mappings[0].indices);
      return mapping;
    }
  }
  if (auto indices = shape.size() == 1 ? indices_of_sibling(parameter, index, rank) : std::nullopt) {
    set_indices(mapping, parameter, std::move(*indices));
    return mapping;
  }
  const IndexMap nowhere(shape[*dim], kUnmapped);
  if (is_own_draw(*parameter.initial.event, reference_[index])) {
    set_indices(mapping, parameter, nowhere);
    return mapping;
  }
  const std::optional<LineForm> form = LineForm::with_dim(parameter.initial, reference_[index], *dim);
  if (!form) {
    unaligned_.insert(unaligned_.end(), {parameter.initial, reference_[index]});
    return std::nullopt;
  }
  const SliceHashes& reference = hashes_.of(reference_[index], *dim, *form);
  if (count_distinct(reference) > 1) {
    set_indices(mapping, parameter, match_exactly(hashes_.of(parameter.initial, *dim, *form), reference));
    if (shape.size() == 1 && mapping.spans.size() > tuning::kMaxRunsInVector) {
      set_indices(mapping, parameter, nowhere);
    }
    return mapping;
  }
  // Every split of a constant tensor has the right values, but only one has the right gradient.
  set_indices(mapping, parameter, nowhere);
  double best = tuning::kMinGradientCosine;
  for (IndexMap& indices : common_splits(shape[*dim], whole[*dim])) {
    ShardMap trial = mapping;
    set_indices(trial, parameter, std::move(indices));
    if (const double similarity = gradient_similarity(parameter, trial); similarity > best) {
      best = similarity;
      mapping = std::move(trial);
    }
  }
  return mapping;
}

std::optional<ShardMap> ShardFinder::by_chunk(const LocalParameter& parameter, size_t index) const {
  const tensor::Shape& shape = parameter.initial.event->shape;
  const tensor::Shape& whole = shape_of(index);
  std::optional<ShardMap> best;
  double best_score = -1;
  if (shape.size() != 1 || whole.size() != 1 || whole[0] <= shape[0] || whole[0] / shape[0] > tuning::kMaxParts) {
    return best;
  }
  int equal_chunks = 0;
  const std::int64_t count = (whole[0] + shape[0] - 1) / shape[0];
  for (std::int64_t chunk = 0; chunk < count; ++chunk) {
    const std::int64_t start = chunk * shape[0];
    ShardMap mapping{.index = index, .spans = {{0, start, std::min(shape[0], whole[0] - start)}}};
    if (is_exact(parameter, mapping)) {
      ++equal_chunks;
      const double similarity = gradient_similarity(parameter, mapping);
      mapping.guessed = similarity <= tuning::kMinGradientCosine;
      const double score =
          mapping.guessed ? static_cast<double>(chunk == parameter.initial.log->rank % count) : 1 + similarity;
      if (score > best_score) {
        best_score = score;
        best = std::move(mapping);
      }
    }
  }
  if (equal_chunks == 1) {
    best->guessed = false;
  }
  const bool are_whole = parameter.initial.has_whole() && reference_[index].has_whole();
  if (Spans blocks =
          best || !are_whole ? Spans{} : find_blocks(parameter.initial.open(), reference_[index].open(), count);
      !blocks.empty()) {
    return ShardMap{.index = index, .spans = std::move(blocks)};
  }
  return best;
}

std::vector<ShardMap> ShardFinder::by_flat_search(const LocalParameter& parameter,
                                                  const std::vector<size_t>& candidates) const {
  TensorSum all{.terms = {parameter.initial}};
  std::ranges::for_each(candidates, [&](size_t index) { all.terms.push_back(reference_[index]); });
  if (!all.has_whole()) {
    std::ranges::copy(all.terms, std::back_inserter(unaligned_));
    return {};
  }
  std::vector<tensor::Tensor> tensors;
  std::ranges::for_each(candidates, [&](size_t index) { tensors.push_back(reference_[index].open()); });
  std::vector<Spans> found = find_runs(parameter.initial.open(), {tensors.begin(), tensors.end()});
  std::vector<ShardMap> mappings;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!found[i].empty()) {
      mappings.push_back({.index = candidates[i], .spans = std::move(found[i])});
    }
  }
  return mappings;
}

bool ShardFinder::is_exact(const LocalParameter& parameter, const ShardMap& mapping) const {
  const TensorEvent& actual = *parameter.initial.event;
  const TensorEvent& reference = *reference_[mapping.index].event;
  // A sketch that was made on a device has another hash than the same tensor elsewhere.
  const bool has_alike_hash = actual.hash == reference.hash || (actual.sketch.empty() && reference.sketch.empty());
  if (mapping.spans.empty() || (!actual.placement && !reference.placement && actual.shape == reference.shape &&
                                actual.dtype == reference.dtype && has_alike_hash)) {
    return !mapping.spans.empty() && actual.hash == reference.hash;
  }
  const StoredValues part = parameter.initial.values();
  const StoredValues whole = reference_[mapping.index].values();
  const tensor::Span& first = mapping.spans.front();
  if (part.whole && whole.whole && part.whole->at(first.actual) != whole.whole->at(first.expected)) {
    return false;
  }
  const std::optional<tensor::Distance> error = distance_over(part, whole, mapping.spans);
  if (!error) {
    unaligned_.insert(unaligned_.end(), {parameter.initial, reference_[mapping.index]});
  }
  return error && error->error2 == 0;
}

double ShardFinder::gradient_similarity(const LocalParameter& parameter, const ShardMap& mapping) const {
  const RecordedTensor& source = reference_[mapping.index];
  for (int iteration = source.event->iteration; iteration < source.event->iteration + tuning::kIterationsSearched;
       ++iteration) {
    const TensorEvent* actual = parameter_event(parameter.initial, Role::kGradient, iteration);
    const TensorEvent* reference = parameter_event(source, Role::kGradient, iteration);
    if (actual == nullptr || reference == nullptr || actual->hash.empty() || reference->hash.empty() ||
        actual->shape != parameter.initial.event->shape || reference->shape != source.event->shape) {
      continue;
    }
    const tensor::Distance error =
        distance_over(parameter.initial.run->values(*actual), source.run->values(*reference), mapping.spans)
            .value_or(tensor::Distance{});
    const double along = error.expected2 + error.drift;
    const double actual2 = error.error2 + error.drift + along;
    if (error.expected2 > 0 && actual2 > 0) {
      return std::max(0.0, along) / std::sqrt(error.expected2 * actual2);
    }
  }
  return 0;
}

void ShardFinder::assign_missing_slices(size_t index, std::vector<RankLayout>& ranks) const {
  std::vector<SplitShard> shards;
  for (RankLayout& rank : ranks) {
    for (LocalParameter& parameter : rank.parameters) {
      if (parameter.mappings.size() == 1 && parameter.mappings[0].index == index &&
          !parameter.mappings[0].indices.empty() &&
          (shards.empty() || shards[0].mapping->dim == parameter.mappings[0].dim)) {
        shards.push_back({&parameter, parameter.mappings.data()});
      }
    }
  }
  if (shards.empty()) {
    return;
  }
  const std::int64_t size = shape_of(index)[shards[0].mapping->dim];
  std::vector<bool> held(size);
  for (const SplitShard& shard : shards) {
    for (const std::int64_t slice : shard.mapping->indices) {
      if (slice != kUnmapped) {
        held[slice] = true;
      }
    }
  }
  std::int64_t next = 0;
  const auto has_missing = [&] {
    while (next < size && held[next]) {
      ++next;
    }
    return next < size;
  };
  const auto fill = [&](const SplitShard& shard, IndexMap indices) {
    for (std::int64_t& slice : indices) {
      if (slice == kUnmapped && has_missing()) {
        slice = next++;
        shard.mapping->guessed = true;
      }
    }
    set_indices(*shard.mapping, *shard.parameter, std::move(indices));
  };
  // Ranks beyond one set of shards are taken to repeat that set.
  size_t set_size = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const SplitShard& shard = shards[i];
    const bool repeats = set_size > 0 && count_mapped(shard.mapping->indices) == 0;
    if (repeats && shards[i % set_size].mapping->indices.size() == shard.mapping->indices.size()) {
      set_indices(*shard.mapping, *shard.parameter, shards[i % set_size].mapping->indices);
      shard.mapping->guessed = true;
    } else {
      fill(shard, shard.mapping->indices);
    }
    if (set_size == 0 && (i + 1) * shards[0].mapping->indices.size() >= static_cast<size_t>(size)) {
      set_size = i + 1;
    }
  }
  while (has_missing()) {
    const SplitShard* duplicate = find_duplicate(shards, next);
    if (duplicate == nullptr) {
      break;
    }
    fill(*duplicate, IndexMap(duplicate->mapping->indices.size(), kUnmapped));
  }
}

}  // namespace rankwise::check
