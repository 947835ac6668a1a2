#include "check/align/samples.hpp"

#include <algorithm>

namespace rankwise::check {
namespace {

std::optional<SampleMatch> find_along(SliceCache& hashes, const RecordedTensor& actual,
                                      std::vector<Candidate> candidates, size_t dim) {
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return !agree_except(actual.event->shape, candidate.source.event->shape, dim);
  });
  // One sketch among them decides the form of all.
  const auto sketched =
      std::ranges::find_if(candidates, [](const Candidate& each) { return !each.source.has_whole(); });
  const RecordedTensor model = sketched == candidates.end() ? actual : sketched->source;
  const std::optional<LineForm> form = LineForm::with_dim(actual, model, dim);
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return !form || LineForm::with_dim(candidate.source, model, dim) != form;
  });
  if (candidates.empty() || !form) {
    return std::nullopt;
  }
  SliceHashes reference_hashes;
  for (const Candidate& candidate : candidates) {
    std::ranges::copy(hashes.of(candidate.source, dim, *form), std::back_inserter(reference_hashes));
  }
  const SliceHashes& actual_hashes = hashes.of(actual, dim, *form);
  IndexMap map = match_exactly(actual_hashes, reference_hashes);
  if (count_mapped(map) < std::ssize(map)) {
    std::vector<tensor::Tensor> tensors;
    tensors.reserve(candidates.size());
    for (const Candidate& candidate : candidates) {
      tensors.push_back(form->sums(candidate.source));
    }
    match_nearly(form->sums(actual), {tensors.begin(), tensors.end()}, form->place_of(dim), map);
  }

  SampleMatch match{.dim = dim};
  for (size_t i = 0; i < map.size(); ++i) {
    (map[i] == kUnmapped ? match.extra : match.found)
        .push_back(map[i] == kUnmapped ? actual_hashes[i] : reference_hashes[map[i]]);
  }
  std::int64_t begin = 0;
  for (const Candidate& candidate : candidates) {
    SampleMap sample_map{
        .pass = candidate.pass, .samples = map, .reference_samples = candidate.source.event->shape[dim]};
    for (std::int64_t& index : sample_map.samples) {
      index = index >= begin && index < begin + sample_map.reference_samples ? index - begin : kUnmapped;
    }
    begin += sample_map.reference_samples;
    if (count_mapped(sample_map.samples) > 0) {
      match.sample_maps.push_back(std::move(sample_map));
    }
  }
  return match;
}

// One process pads a batch to its longest sample, which most ranks do not have.
std::optional<SampleMatch> find_padded(SliceCache& hashes, const RecordedTensor& actual,
                                       const std::vector<Candidate>& candidates) {
  for (const Candidate& candidate : candidates) {
    const tensor::Shape& whole = candidate.source.event->shape;
    const auto found = whole == actual.event->shape || !actual.has_whole() || !candidate.source.has_whole()
                           ? std::nullopt
                           : locate_samples(actual.open(), candidate.source.open());
    if (found && !found->padding.sizes.empty()) {
      SampleMatch match{.sample_maps = {{candidate.pass, found->samples, whole[found->dim], found->padding}},
                        .dim = found->dim};
      for (const std::int64_t index : found->samples) {
        match.found.push_back(hashes.of(candidate.source, found->dim)[index]);
      }
      return match;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<SampleMatch> find_samples(SliceCache& hashes, const RecordedTensor& actual,
                                        const std::vector<Candidate>& candidates) {
  const tensor::Shape& shape = actual.event->shape;
  if (shape.empty() || tensor::numel_of(shape) == 0) {
    return std::nullopt;
  }
  for (const Candidate& candidate : candidates) {
    if (candidate.source.event->hash == actual.event->hash) {
      return SampleMatch{.sample_maps = {{.pass = candidate.pass}},
                         .found = actual.has_whole() ? hashes.of(actual, 0) : SliceHashes{}};
    }
  }
  std::optional<SampleMatch> best;
  for (size_t dim = 0; dim < shape.size() && !(best && best->extra.empty()); ++dim) {
    auto match = find_along(hashes, actual, candidates, dim);
    // Beyond the first dimension, a few equal slices are more likely padding than samples.
    if (match && (!best || (best->found.empty() && match->found.size() > match->extra.size()))) {
      best = std::move(match);
    }
  }
  auto padded = best && best->extra.empty() ? std::nullopt : find_padded(hashes, actual, candidates);
  return padded ? padded : best;
}

void SampleTally::add(int iteration, const Pass& like, const std::string& slot, int rank, const SampleMatch& match) {
  const ModulePath model{like.root().model, like.root().name};
  Count& count = counts_.try_emplace({iteration, model}, Count{.slot = slot, .dim = match.dim}).first->second;
  if (match.sample_maps.size() == 1 && match.sample_maps[0].samples.empty()) {
    count.whole_passes.insert(match.sample_maps[0].pass);
  }
  for (const SliceHashes* samples : {&match.found, &match.extra}) {
    for (const std::uint64_t sample : *samples) {
      if (count.first_rank.try_emplace(sample, rank).first->second != rank) {
        count.repeating_ranks.insert(rank);
      }
    }
  }
  count.extra.insert(match.extra.begin(), match.extra.end());
  if (!match.extra.empty()) {
    count.ranks_with_extra.insert(rank);
  }
  if (!match.found.empty()) {
    count.matching_ranks.insert(rank);
  }
}

std::vector<SampleMismatch> SampleTally::sample_mismatches(
    SliceCache& hashes, const std::vector<Pass>& reference,
    const std::function<bool(const Pass&, int iteration)>& counts) const {
  std::vector<SampleMismatch> found;
  for (const auto& [where, count] : counts_) {
    SampleMismatch mismatch{.iteration = where.first,
                            .name = where.second.second,
                            .extra = std::ssize(count.extra),
                            .ranks_with_extra = {count.ranks_with_extra.begin(), count.ranks_with_extra.end()},
                            .repeating_ranks = {count.repeating_ranks.begin(), count.repeating_ranks.end()}};
    mismatch.has_mixed_rank =
        std::ranges::any_of(mismatch.ranks_with_extra, [&](int rank) { return count.matching_ranks.contains(rank); });
    std::set<std::uint64_t> distinct;
    for (const Pass& pass : reference) {
      const CallEvent& root = pass.root();
      for (const RecordedTensor& input : pass.inputs) {
        const TensorEvent& event = *input.event;
        if (ModulePath{root.model, root.name} != where.second || !counts(pass, where.first) ||
            event.slot != count.slot || event.computed || event.shape.size() <= count.dim) {
          continue;
        }
        mismatch.shape = event.shape;
        mismatch.name = root.name.empty() ? root.type : root.name;
        for (const std::uint64_t sample : hashes.of(input, count.dim)) {
          const bool seen = count.whole_passes.contains(&pass) || count.first_rank.contains(sample);
          mismatch.missing += distinct.insert(sample).second && !seen ? 1 : 0;
        }
      }
    }
    mismatch.reference_samples = std::ssize(distinct);
    if (mismatch.reference_samples > 0 && (mismatch.missing > 0 || mismatch.extra > 0)) {
      found.push_back(std::move(mismatch));
    }
  }
  return found;
}

}  // namespace rankwise::check
