#include "check/align/spans.hpp"

#include <algorithm>

namespace rankwise::check {
namespace {

void append(Spans& spans, const tensor::Span& span) {
  if (span.count == 0) {
    return;
  }
  if (!spans.empty()) {
    tensor::Span& last = spans.back();
    if (last.actual + last.count == span.actual && last.expected + last.count == span.expected) {
      last.count += span.count;
      return;
    }
  }
  spans.push_back(span);
}

// Maps the elements of a shard to those of the whole tensor.
Spans spans_in_whole(const TensorEvent& event) {
  Spans spans;
  if (!event.placement) {
    append(spans, {.actual = 0, .expected = 0, .count = tensor::numel_of(event.shape)});
  } else if (event.placement->flat) {
    std::int64_t offset = 0;
    for (const Range& range : event.placement->held.front()) {
      append(spans, {.actual = offset, .expected = range.start, .count = range.count});
      offset += range.count;
    }
    sort_and_merge(spans);
  } else {
    std::vector<IndexMap> maps(event.shape.size());
    for (size_t dim = 0; dim < maps.size(); ++dim) {
      if (event.shape[dim] != event.placement->whole[dim]) {
        maps[dim] = index_map_of(event.placement->held[dim]);
      }
    }
    spans = spans_of(event.shape, event.placement->whole, maps);
  }
  return spans;
}

}  // namespace

IndexMap index_range(std::int64_t start, std::int64_t count, std::int64_t stride) {
  IndexMap map(count);
  for (std::int64_t i = 0; i < count; ++i) {
    map[i] = start + (i * stride);
  }
  return map;
}

IndexMap index_map_of(const std::vector<Range>& ranges) {
  IndexMap map;
  for (const Range& range : ranges) {
    std::ranges::copy(index_range(range.start, range.count), std::back_inserter(map));
  }
  return map;
}

std::int64_t count_mapped(const IndexMap& map) { return std::ssize(map) - std::ranges::count(map, kUnmapped); }

Spans spans_of(const tensor::Shape& actual, const tensor::Shape& reference, const std::vector<IndexMap>& maps) {
  if (tensor::numel_of(actual) == 0) {
    return {};
  }
  // Built from the innermost dimension outwards, so that whole trailing dimensions stay one span.
  Spans spans{{.actual = 0, .expected = 0, .count = 1}};
  std::int64_t actual_stride = 1;
  std::int64_t reference_stride = 1;
  for (size_t dim = actual.size(); dim-- > 0;) {
    Spans outer;
    for (std::int64_t i = 0; i < actual[dim]; ++i) {
      const std::int64_t to = maps[dim].empty() ? i : maps[dim][i];
      if (to == kUnmapped) {
        continue;
      }
      for (const tensor::Span& inner : spans) {
        append(outer, {.actual = inner.actual + (i * actual_stride),
                       .expected = inner.expected + (to * reference_stride),
                       .count = inner.count});
      }
    }
    spans = std::move(outer);
    actual_stride *= actual[dim];
    reference_stride *= reference[dim];
  }
  sort_and_merge(spans);
  return spans;
}

const tensor::Shape& whole_shape(const TensorEvent& event) {
  return event.placement ? event.placement->whole : event.shape;
}

Spans declared_overlap(const TensorEvent& actual, const TensorEvent& reference) {
  const Spans of_actual = spans_in_whole(actual);
  const Spans of_reference = spans_in_whole(reference);
  Spans both;
  for (auto a = of_actual.begin(), b = of_reference.begin(); a != of_actual.end() && b != of_reference.end();) {
    const std::int64_t begin = std::max(a->expected, b->expected);
    const std::int64_t end = std::min(a->expected + a->count, b->expected + b->count);
    if (begin < end) {
      append(both, {.actual = a->actual + begin - a->expected,
                    .expected = b->actual + begin - b->expected,
                    .count = end - begin});
    }
    ++(a->expected + a->count == end ? a : b);
  }
  sort_and_merge(both);
  return both;
}

void sort_and_merge(Spans& spans) {
  std::ranges::stable_sort(spans, {}, &tensor::Span::expected);
  Spans merged;
  for (const tensor::Span& span : spans) {
    append(merged, span);
  }
  spans = std::move(merged);
}

std::int64_t count_covered(Spans spans) {
  std::ranges::sort(spans, {}, &tensor::Span::expected);
  std::int64_t count = 0;
  std::int64_t reached = 0;
  for (const tensor::Span& span : spans) {
    const std::int64_t end = std::max(reached, span.expected + span.count);
    count += end - std::max(reached, span.expected);
    reached = end;
  }
  return count;
}

}  // namespace rankwise::check
