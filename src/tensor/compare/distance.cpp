#include "tensor/compare/distance.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "tensor/compare/distance_kernel.hpp"

namespace rankwise::tensor {
namespace {

// A block is small enough to be in the cache still when its bytes are compared, and cheap to redo if it holds a NaN.
constexpr std::int64_t kBlock = 2048;
constexpr std::int64_t kChunk = 128 * kBlock;

struct Inputs {
  const TensorView* actual;
  const TensorView* expected;
  std::span<const Span> spans;
  std::int64_t row_length;
  DistanceKernel kernel;
};

/// One thread's unit of work: `count` elements of the spans, starting `offset` elements into span number `span`.
struct Chunk {
  size_t span = 0;
  std::int64_t offset = 0;
  std::int64_t count = 0;
};

/// The sums over those parts of one row that have been seen so far.
struct Row {
  std::int64_t index = -1;
  double error2 = 0;
  double expected2 = 0;
};

/// Adds `part` to the `open` row, or starts a new row. Sums only grow, so an unfinished row may count towards the
/// maxima.
void extend(Row& open, const Row& part, Distance& total) {
  if (part.index != open.index) {
    open = Row{part.index};
  }
  open.error2 += part.error2;
  open.expected2 += part.expected2;
  total.row_error2 = std::max(total.row_error2, open.error2);
  total.row_expected2 = std::max(total.row_expected2, open.expected2);
}

/// A chunk's distance, and the rows that it may share with its neighbours.
struct ChunkResult {
  Distance total;
  Row first;
  Row last;
};

Distance measure_row_scalar(const TensorView& actual, const TensorView& expected, const Span& row) {
  const bool wide = actual.dtype == DType::kI64 || expected.dtype == DType::kI64;
  const auto exact = [](const TensorView& tensor, std::int64_t i) { return load_exact(tensor.dtype, tensor.data, i); };
  Distance result;
  for (std::int64_t i = 0; i < row.count; ++i) {
    const double value = actual.at(row.actual + i);
    const double reference = expected.at(row.expected + i);
    if (std::isfinite(value) && std::isfinite(reference)) {
      const double error =
          wide ? static_cast<double>((exact(actual, row.actual + i) - exact(expected, row.expected + i)).real())
               : value - reference;
      result.error2 += error * error;
      result.expected2 += reference * reference;
      result.drift += error * reference;
    } else {
      const bool equal = value == reference || (std::isnan(value) && std::isnan(reference));
      result.non_finite += equal ? 0 : 1;
      result.expected_non_finite += std::isfinite(reference) ? 0 : 1;
    }
  }
  result.row_error2 = result.error2;
  result.row_expected2 = result.expected2;
  return result;
}

Distance measure_block(const Inputs& in, const Span& block, std::int64_t length) {
  if (in.kernel != nullptr) {
    const Distance result =
        in.kernel(in.actual->address(block.actual), in.expected->address(block.expected), block.count / length, length);
    if (std::isfinite(result.error2)) {
      return result;
    }
  }
  Distance result;
  for (std::int64_t i = 0; i < block.count; i += length) {
    result += measure_row_scalar(*in.actual, *in.expected, {block.actual + i, block.expected + i, length});
  }
  return result;
}

/// Measures the first block of `rest`, which is either whole rows or a part of one, and returns its size.
std::int64_t add_block(const Inputs& in, const Span& rest, ChunkResult& partial) {
  const std::int64_t row = rest.expected / in.row_length;
  const std::int64_t column = rest.expected % in.row_length;
  const std::int64_t limit = std::min(rest.count, kBlock);
  const std::int64_t length = std::min(limit, in.row_length - column);
  const bool whole_rows = length == in.row_length;
  const Span block{rest.actual, rest.expected, whole_rows ? limit / length * length : length};

  Distance result = measure_block(in, block, length);
  result.count = block.count;
  result.same_bits = partial.total.same_bits && result.error2 == 0 &&
                     std::memcmp(in.actual->address(block.actual), in.expected->address(block.expected),
                                 static_cast<size_t>(block.count) * size_of(in.expected->dtype)) == 0;
  partial.total += result;
  if (!whole_rows) {
    extend(partial.last, {row, result.error2, result.expected2}, partial.total);
    if (partial.first.index < 0 || partial.first.index == row) {
      partial.first = partial.last;
    }
  }
  return block.count;
}

ChunkResult measure_chunk(const Inputs& in, Chunk chunk) {
  ChunkResult partial;
  partial.total.same_bits = in.actual->dtype == in.expected->dtype;
  while (chunk.count > 0) {
    const Span& span = in.spans[chunk.span];
    if (chunk.offset == span.count) {
      ++chunk.span;
      chunk.offset = 0;
      continue;
    }
    const Span rest{span.actual + chunk.offset, span.expected + chunk.offset,
                    std::min(span.count - chunk.offset, chunk.count)};
    const std::int64_t done = add_block(in, rest, partial);
    chunk.offset += done;
    chunk.count -= done;
  }
  return partial;
}

// The chunks depend only on the input, so the order of every sum is the same on any number of threads.
std::vector<Chunk> cut_into_chunks(std::span<const Span> spans, std::int64_t row_length) {
  const std::int64_t size = row_length < kChunk ? kChunk / row_length * row_length : kChunk;
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < spans.size(); ++i) {
    for (std::int64_t offset = 0; offset < spans[i].count;) {
      if (chunks.empty() || chunks.back().count == size) {
        chunks.push_back({i, offset, 0});
      }
      const std::int64_t taken = std::min(spans[i].count - offset, size - chunks.back().count);
      chunks.back().count += taken;
      offset += taken;
    }
  }
  return chunks;
}

void require_inside(std::span<const Span> spans, std::int64_t actual, std::int64_t expected) {
  for (const Span& span : spans) {
    if (span.count < 0 || span.actual < 0 || span.expected < 0 || span.count > actual - span.actual ||
        span.count > expected - span.expected) {
      throw base::Error(
          fmt::format("distance: {} elements from {} and {} do not lie inside tensors of {} and {} elements",
                      span.count, span.actual, span.expected, actual, expected));
    }
  }
}

}  // namespace

Distance distance(const TensorView& actual, const TensorView& expected, std::span<const Span> spans,
                  std::int64_t row_length) {
  if (row_length < 1) {
    throw base::Error(fmt::format("distance: the row length is {}, expected at least 1", row_length));
  }
  require_inside(spans, actual.numel(), expected.numel());
  const bool same_dtype = actual.dtype == expected.dtype;
  const Inputs in{&actual, &expected, spans, row_length, same_dtype ? distance_kernel_for(expected.dtype) : nullptr};
  const std::vector<Chunk> chunks = cut_into_chunks(spans, row_length);
  std::vector<ChunkResult> partials(chunks.size());
  base::for_each_chunk(chunks.size(), [&](size_t i) { partials[i] = measure_chunk(in, chunks[i]); });

  Distance total;
  total.same_bits = same_dtype;
  Row open;
  for (const ChunkResult& partial : partials) {
    total += partial.total;
    extend(open, partial.first, total);
    if (partial.last.index != partial.first.index) {
      open = partial.last;
    }
  }
  return total;
}

Distance distance(const TensorView& actual, const TensorView& expected) {
  if (actual.numel() != expected.numel()) {
    throw base::Error(
        fmt::format("distance: the tensor has {} elements, expected {}", actual.numel(), expected.numel()));
  }
  const Span whole{0, 0, expected.numel()};
  return distance(actual, expected, {&whole, 1}, row_length_of(expected.shape));
}

}  // namespace rankwise::tensor
