#pragma once

#include <cstdint>
#include <vector>

#include "check/trace/events.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {

/// Sorted by `expected`.
using Spans = std::vector<tensor::Span>;

/// For each index along one dimension of the actual tensor, the expected tensor's index, or kNowhere.
using IndexMap = std::vector<std::int64_t>;
inline constexpr std::int64_t kNowhere = -1;

/// `count` indices from `start`, `stride` apart.
IndexMap index_run(std::int64_t start, std::int64_t count, std::int64_t stride = 1);
IndexMap index_map_of(const std::vector<Range>& ranges);
std::int64_t count_mapped(const IndexMap& map);

/// The elements that one map per dimension selects. An empty map is the identity.
Spans spans_of(const tensor::Shape& actual, const tensor::Shape& expected, const std::vector<IndexMap>& maps);

/// The shape of the whole tensor that an event says it is a part of.
const tensor::Shape& whole_shape(const TensorEvent& event);

/// What two parts of one whole have in common, by their declared placements.
Spans declared_overlap(const TensorEvent& actual, const TensorEvent& expected);

void sort_and_merge(Spans& spans);
std::int64_t count_of(const Spans& spans);

/// How many distinct expected elements the spans reach.
std::int64_t count_covered(Spans spans);

}  // namespace rankwise::check
