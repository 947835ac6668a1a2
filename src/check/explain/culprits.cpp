#include "check/explain/culprits.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "check/align/flat_search.hpp"

namespace rankwise::check {
namespace {

Spans intersect(const Spans& spans, const Spans& windows) {
  Spans inside;
  for (const tensor::Span& span : spans) {
    for (const tensor::Span& window : windows) {
      const std::int64_t begin = std::max(span.expected, window.actual);
      const std::int64_t end = std::min(span.expected + span.count, window.actual + window.count);
      if (begin < end) {
        inside.push_back({.actual = span.actual + begin - span.expected, .expected = begin, .count = end - begin});
      }
    }
  }
  sort_and_merge(inside);
  return inside;
}

// Under flat sharding, a rank that computes a gradient may hold none of its elements.
std::set<int> ranks_with_empty_shards(const Comparison& comparison, const TensorPair& pair) {
  const auto is_empty_shard = [&](const TensorEvent& event) {
    return event.role == Role::kInitial && event.name == pair.name && event.placement && event.placement->flat &&
           tensor::numel_of(event.shape) == 0;
  };
  std::set<int> ranks;
  for (const RankLog& log : comparison.actual->ranks) {
    if (pair.phase == Phase::kBackward && std::ranges::any_of(log.tensors, is_empty_shard)) {
      ranks.insert(log.rank);
    }
  }
  return ranks;
}

}  // namespace

void separate_victims(const Comparison& comparison, const TensorPair& pair, const std::set<int>& also_wrong,
                      const std::vector<int>& culprits, report::Finding& finding) {
  std::set<int> holders = ranks_with_empty_shards(comparison, pair);
  std::ranges::set_intersection(holders, also_wrong, std::back_inserter(finding.ranks));
  std::ranges::sort(finding.ranks);
  finding.ranks.erase(std::ranges::unique(finding.ranks).begin(), finding.ranks.end());
  for (const Shard& shard : pair.shards) {
    holders.insert(shard.ranks.begin(), shard.ranks.end());
  }
  const bool is_reduced = pair.phase == Phase::kBackward ? pair.copies().size() == pair.shards.size()
                                                         : pair.phase == Phase::kForward && pair.shards.size() == 1;
  if (!is_reduced || holders.size() < 2 || finding.ranks.size() < holders.size()) {
    return;
  }
  if (!culprits.empty()) {
    finding.details.push_back(
        {"ranks", fmt::format("wrong on {}, but it begins only on {}", report::describe_ranks(finding.ranks),
                              report::describe_ranks(culprits))});
    finding.ranks = culprits;
  } else if (finding.cause == Cause::kValues || finding.cause == Cause::kNonFinite) {
    finding.details.push_back({"ranks", fmt::format("wrong on {}; a reduction hides whether all or one began it",
                                                    report::describe_ranks(finding.ranks))});
    finding.ranks.clear();
  }
}

const TensorEvent* parameter_in_buffer(const Comparison& comparison, const TensorPair& pair) {
  if (!pair.want_whole()) {
    return nullptr;
  }
  std::vector<const TensorEvent*> events;
  std::vector<Spans> windows;
  // Norms and biases start constant, so they can be told apart only after a step.
  for (int iteration = -1; iteration <= 0 && std::ranges::all_of(windows, &Spans::empty); ++iteration) {
    std::vector<tensor::Tensor> tensors;
    std::optional<tensor::Tensor> buffer;
    events.clear();
    for (const RecordedTensor& source : comparison.layout.reference) {
      const TensorEvent* stepped = parameter_event(source, Role::kUpdated, iteration);
      const TensorEvent& values = stepped == nullptr ? *source.event : *stepped;
      if (!source.run->want_whole(values)) {
        continue;
      }
      if (source.event->model >= 0) {
        events.push_back(source.event);
        tensors.push_back(source.run->open(values));
      } else if (source.log == pair.log && source.event->name == pair.name) {
        buffer = source.run->open(values);
      }
    }
    if (!buffer) {
      return nullptr;
    }
    windows = find_runs(*buffer, {tensors.begin(), tensors.end()});
  }
  const tensor::Tensor reference = pair.reference.open();
  const TensorEvent* worst = nullptr;
  double largest = 0;
  for (const Shard& shard : pair.shards) {
    const tensor::Tensor actual = shard.value.open();
    for (size_t i = 0; i < windows.size(); ++i) {
      const tensor::Distance error =
          tensor::distance(actual, reference, intersect(shard.spans, windows[i]), reference.numel());
      if (const double size = error.non_finite > 0 ? HUGE_VAL : error.error2; size > largest) {
        largest = size;
        worst = events[i];
      }
    }
  }
  return worst;
}

}  // namespace rankwise::check
