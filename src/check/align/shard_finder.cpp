#include "check/judge/shards.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "check/judge/flat_search.hpp"
#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

std::optional<size_t> only_differing_dim(const tensor::Shape& actual, const tensor::Shape& expected) {
  for (size_t dim = 0; dim < actual.size(); ++dim) {
    if (agree_beside(actual, expected, dim) && actual[dim] != expected[dim]) {
      return dim;
    }
  }
  return std::nullopt;
}

struct ShardHolder {
  const Holding* holding;
  Link* link;
};

// Of two ranks that hold the same slices, the one that should hold the missing ones, going by rank order.
ShardHolder* find_duplicate(std::vector<ShardHolder>& holders, std::int64_t first_missing) {
  for (auto later = holders.begin(); later != holders.end(); ++later) {
    const IndexMap& cut = later->link->cut;
    const auto earlier = std::find_if(holders.begin(), later, [&](const ShardHolder& h) { return h.link->cut == cut; });
    if (earlier != later && count_mapped(cut) > 0) {
      return first_missing < cut.front() ? &*earlier : &*later;
    }
  }
  return nullptr;
}

}  // namespace

ShardFinder::ShardFinder(const std::vector<Source>& expected) : expected_(expected) {
  for (const Source& source : expected) {
    tensors_.push_back(source.open());
  }
}

void ShardFinder::set_cut(Link& link, const Holding& holding, IndexMap cut) const {
  const tensor::Shape& shape = holding.initial.event->shape;
  std::vector<IndexMap> maps(shape.size());
  maps[link.dim] = link.cut = std::move(cut);
  link.spans = spans_of(shape, tensors_[link.expected].shape, maps);
}

std::optional<Link> ShardFinder::declared(const Holding& holding, size_t expected) const {
  const TensorEvent& mine = *holding.initial.event;
  const TensorEvent& theirs = *expected_[expected].event;
  if (whole_shape(mine) != whole_shape(theirs)) {
    return std::nullopt;
  }
  return Link{.expected = expected, .spans = declared_overlap(mine, theirs)};
}

std::optional<IndexMap> ShardFinder::cut_beside(const Holding& holding, size_t expected, const RankLayout& rank) const {
  const Path module = parent_of(path_of(*holding.initial.event));
  const Source& target = expected_[expected];
  for (const Holding& sibling : rank.holdings) {
    if (sibling.initial.event->shape.size() < 2 || parent_of(path_of(*sibling.initial.event)) != module) {
      continue;
    }
    for (const Link& link : sibling.links) {
      const Source& other = expected_[link.expected];
      if (other.log == target.log && parent_of(path_of(*other.event)) == parent_of(path_of(*target.event)) &&
          std::ssize(link.cut) == holding.initial.event->shape[0] && !link.cut.empty() &&
          other.event->shape[link.dim] == target.event->shape[0]) {
        return link.cut;
      }
    }
  }
  return std::nullopt;
}

std::optional<Link> ShardFinder::learnt(const Holding& holding, size_t expected, const RankLayout& rank) {
  const tensor::Shape& shape = holding.initial.event->shape;
  const tensor::Tensor& whole = tensors_[expected];
  const std::optional<size_t> dim = only_differing_dim(shape, whole.shape);
  if (!dim || whole.shape[*dim] > tuning::kLongestDimension) {
    return std::nullopt;
  }
  Link link{.expected = expected, .dim = *dim};
  // A model that is built again from trained weights has no equal bits to go by, and is cut as the first was.
  for (const Holding& earlier : rank.holdings) {
    const TensorEvent& event = *earlier.initial.event;
    if (event.round < holding.initial.event->round && event.name == holding.initial.event->name &&
        event.shape == shape && earlier.links.size() == 1 && !earlier.links[0].cut.empty() &&
        tensors_[earlier.links[0].expected].shape == whole.shape) {
      set_cut(link, holding, earlier.links[0].cut);
      return link;
    }
  }
  if (auto cut = shape.size() == 1 ? cut_beside(holding, expected, rank) : std::nullopt) {
    set_cut(link, holding, std::move(*cut));
    return link;
  }
  const SliceHashes& theirs = hashes_.of(expected_[expected], *dim);
  const IndexMap nowhere(shape[*dim], kNowhere);
  if (count_distinct(theirs) > 1) {
    set_cut(link, holding, match_exactly(hashes_.of(holding.initial, *dim), theirs));
    if (shape.size() == 1 && link.spans.size() > tuning::kMostRunsInVector) {
      set_cut(link, holding, nowhere);
    }
    return link;
  }
  // Every cut of a constant has the right values, but only one has its gradient.
  set_cut(link, holding, nowhere);
  double best = tuning::kLikeGradient;
  for (IndexMap& cut : common_cuts(shape[*dim], whole.shape[*dim])) {
    Link trial = link;
    set_cut(trial, holding, std::move(cut));
    if (const double likeness = gradient_likeness(holding, trial); likeness > best) {
      best = likeness;
      link = std::move(trial);
    }
  }
  return link;
}

std::optional<Link> ShardFinder::chunk_of_buffer(const Holding& holding, size_t expected) const {
  const tensor::Shape& shape = holding.initial.event->shape;
  const tensor::Shape& whole = tensors_[expected].shape;
  std::optional<Link> best;
  double best_score = -1;
  if (shape.size() != 1 || whole.size() != 1 || whole[0] <= shape[0] || whole[0] / shape[0] > tuning::kMostParts) {
    return best;
  }
  int equal_chunks = 0;
  const std::int64_t count = (whole[0] + shape[0] - 1) / shape[0];
  for (std::int64_t chunk = 0; chunk < count; ++chunk) {
    const std::int64_t start = chunk * shape[0];
    Link link{.expected = expected, .spans = {{0, start, std::min(shape[0], whole[0] - start)}}};
    if (is_exact(holding, link)) {
      ++equal_chunks;
      const double likeness = gradient_likeness(holding, link);
      link.guessed = likeness <= tuning::kLikeGradient;
      const double score =
          link.guessed ? static_cast<double>(chunk == holding.initial.log->rank % count) : 1 + likeness;
      best = score > std::exchange(best_score, std::max(score, best_score)) ? std::move(link) : best;
    }
  }
  if (equal_chunks == 1) {
    best->guessed = false;
  }
  if (Spans blocks = best ? Spans{} : find_blocks(holding.initial.open(), tensors_[expected], count); !blocks.empty()) {
    return Link{.expected = expected, .spans = std::move(blocks)};
  }
  return best;
}

std::vector<Link> ShardFinder::flattened(const Holding& holding, const std::vector<size_t>& candidates) const {
  std::vector<tensor::TensorView> tensors;
  tensors.reserve(candidates.size());
  for (const size_t index : candidates) {
    tensors.push_back(tensors_[index]);
  }
  std::vector<Spans> found = find_runs(holding.initial.open(), tensors);
  std::vector<Link> links;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!found[i].empty()) {
      links.push_back({.expected = candidates[i], .spans = std::move(found[i])});
    }
  }
  return links;
}

bool ShardFinder::is_exact(const Holding& holding, const Link& link) const {
  const TensorEvent& mine = *holding.initial.event;
  const TensorEvent& theirs = *expected_[link.expected].event;
  if (link.spans.empty() ||
      (!mine.placement && !theirs.placement && mine.shape == theirs.shape && mine.dtype == theirs.dtype)) {
    return !link.spans.empty() && mine.hash == theirs.hash;
  }
  const tensor::Tensor tensor = holding.initial.open();
  const tensor::Tensor& whole = tensors_[link.expected];
  const tensor::Span& first = link.spans.front();
  return tensor.at(first.actual) == whole.at(first.expected) &&
         tensor::distance(tensor, whole, link.spans, tensor::row_length_of(whole.shape)).error2 == 0;
}

double ShardFinder::gradient_likeness(const Holding& holding, const Link& link) const {
  const Source& source = expected_[link.expected];
  for (int round = source.event->round; round < source.event->round + tuning::kRoundsSearched; ++round) {
    const TensorEvent* mine = parameter_event(holding.initial, Role::kGradient, round);
    const TensorEvent* theirs = parameter_event(source, Role::kGradient, round);
    if (mine == nullptr || theirs == nullptr || mine->hash.empty() || theirs->hash.empty() ||
        mine->shape != holding.initial.event->shape || theirs->shape != source.event->shape) {
      continue;
    }
    const tensor::Distance gap = tensor::distance(holding.initial.run->open(*mine), source.run->open(*theirs),
                                                  link.spans, tensor::row_length_of(theirs->shape));
    const double along = gap.expected2 + gap.drift;
    const double actual2 = gap.error2 + gap.drift + along;
    if (gap.expected2 > 0 && actual2 > 0) {
      return std::max(0.0, along) / std::sqrt(gap.expected2 * actual2);
    }
  }
  return 0;
}

void ShardFinder::hand_out_missing(size_t expected, std::vector<RankLayout>& ranks) const {
  std::vector<ShardHolder> holders;
  for (RankLayout& rank : ranks) {
    for (Holding& holding : rank.holdings) {
      if (holding.links.size() == 1 && holding.links[0].expected == expected && !holding.links[0].cut.empty() &&
          (holders.empty() || holders[0].link->dim == holding.links[0].dim)) {
        holders.push_back({&holding, holding.links.data()});
      }
    }
  }
  if (holders.empty()) {
    return;
  }
  const std::int64_t size = tensors_[expected].shape[holders[0].link->dim];
  std::vector<bool> held(size);
  for (const ShardHolder& holder : holders) {
    for (const std::int64_t index : holder.link->cut) {
      if (index != kNowhere) {
        held[index] = true;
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
  const auto fill = [&](const ShardHolder& holder, IndexMap cut) {
    for (std::int64_t& index : cut) {
      if (index == kNowhere && has_missing()) {
        index = next++;
        holder.link->guessed = true;
      }
    }
    set_cut(*holder.link, *holder.holding, std::move(cut));
  };
  // Ranks beyond one set of shards are taken to repeat that set.
  size_t shards = 0;
  for (size_t i = 0; i < holders.size(); ++i) {
    const ShardHolder& holder = holders[i];
    const bool repeats = shards > 0 && count_mapped(holder.link->cut) == 0;
    if (repeats && holders[i % shards].link->cut.size() == holder.link->cut.size()) {
      set_cut(*holder.link, *holder.holding, holders[i % shards].link->cut);
      holder.link->guessed = true;
    } else {
      fill(holder, holder.link->cut);
    }
    if (shards == 0 && (i + 1) * holders[0].link->cut.size() >= static_cast<size_t>(size)) {
      shards = i + 1;
    }
  }
  while (has_missing()) {
    const ShardHolder* duplicate = find_duplicate(holders, next);
    if (duplicate == nullptr) {
      break;
    }
    fill(*duplicate, IndexMap(duplicate->link->cut.size(), kNowhere));
  }
}

}  // namespace rankwise::check
