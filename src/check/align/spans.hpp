#pragma once

#include "check/trace/events.hpp"
#include "tensor/compare/distance.hpp"

// Which elements of a rank's tensor correspond to which of the reference's: by dimension, or as flat spans.
namespace rankwise::check {

/// Sorted by their position in the reference's tensor.
using Spans = std::vector<tensor::Span>;

/// For each index along one dimension of the actual tensor, the reference's index, or kUnmapped.
using IndexMap = std::vector<std::int64_t>;
inline constexpr std::int64_t kUnmapped = -1;

/// `count` indices from `start`, `stride` apart.
IndexMap index_range(std::int64_t start, std::int64_t count, std::int64_t stride = 1);
IndexMap index_map_of(const std::vector<Range>& ranges);
std::int64_t count_mapped(const IndexMap& map);

/// The elements that one map per dimension selects. An empty map is the identity.
Spans spans_of(const tensor::Shape& actual, const tensor::Shape& reference, const std::vector<IndexMap>& maps);

/// The shape of the whole tensor that an event says it is a part of.
const tensor::Shape& whole_shape(const TensorEvent& event);

/// The elements that two shards of one tensor have in common, by their declared placements.
Spans declared_overlap(const TensorEvent& actual, const TensorEvent& reference);

void sort_and_merge(Spans& spans);

/// How many distinct elements of the reference the spans cover.
std::int64_t count_covered(Spans spans);

}  // namespace rankwise::check
