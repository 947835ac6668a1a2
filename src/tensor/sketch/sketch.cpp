#include "tensor/sketch/sketch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "tensor/sketch/sketch_kernel.hpp"

namespace rankwise::tensor {
namespace {

// A tile's sums of columns fit the second-level cache, and are few beside its elements.
constexpr std::int64_t kTileColumns = 4096;
constexpr std::int64_t kTileElements = std::int64_t{1} << 21;

/// One thread's unit of work: rows that all have the same columns, which are consecutive in the whole.
struct Tile {
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t column = 0;
  std::int64_t columns = 0;
};

void add_tiles(const SketchFrame& frame, const Tile& block, std::vector<Tile>& tiles) {
  const std::vector<std::int64_t>& indices = frame.indices.columns;
  const std::int64_t end = block.column + block.columns;
  for (std::int64_t column = block.column, width = 1; column < end; column += std::exchange(width, 1)) {
    while (column + width < end && width < kTileColumns && indices[column + width] == indices[column] + width) {
      ++width;
    }
    const std::int64_t height = kTileElements / width;
    for (std::int64_t row = 0; row < block.rows; row += height) {
      tiles.push_back({block.row + row, std::min(height, block.rows - row), column, width});
    }
  }
}

std::vector<Tile> cut_into_tiles(const SketchFrame& frame) {
  const std::int64_t width = frame.lines(Axis::kColumns);
  std::vector<Tile> tiles;
  for (std::int64_t at = frame.first_column, end = at + frame.elements; at < end;) {
    const std::int64_t columns = std::min(width - (at % width), end - at);
    const std::int64_t rows = columns == width ? (end - at) / width : 1;
    add_tiles(frame, {at / width, rows, at % width, columns}, tiles);
    at += rows * columns;
  }
  return tiles;
}

}  // namespace

SketchFrame SketchFrame::of(const Shape& shape, size_t row_dims) {
  SketchFrame frame{.row_dims = row_dims, .elements = numel_of(shape)};
  const auto split = shape.begin() + static_cast<std::ptrdiff_t>(row_dims);
  frame.indices.rows.resize(numel_of({shape.begin(), split}));
  frame.indices.columns.resize(frame.whole_columns = numel_of({split, shape.end()}));
  for (const Axis axis : kAxes) {
    std::iota(frame.indices[axis].begin(), frame.indices[axis].end(), 0);
  }
  return frame;
}

std::int64_t SketchFrame::elements_in(Axis axis, std::int64_t line) const {
  const std::int64_t width = lines(Axis::kColumns);
  const std::int64_t end = first_column + elements;
  if (axis == Axis::kRows) {
    return std::min(end, (line + 1) * width) - std::max(first_column, line * width);
  }
  return (end / width) + (line < end % width ? 1 : 0) - (line < first_column ? 1 : 0);
}

std::vector<std::pair<std::int64_t, std::int64_t>> SketchFrame::sampled(std::int64_t stride) const {
  std::vector<std::pair<std::int64_t, std::int64_t>> found;
  std::unordered_map<std::int64_t, std::int64_t> local_columns;
  const std::int64_t width = lines(Axis::kColumns);
  for (std::int64_t column = 0; stride > 0 && width != whole_columns && column < width; ++column) {
    local_columns[indices.columns[column]] = column;
  }
  for (std::int64_t row = 0; stride > 0 && row < lines(Axis::kRows); ++row) {
    const std::int64_t start = indices.rows[row] * whole_columns;
    for (std::int64_t number = (start + stride - 1) / stride; number * stride < start + whole_columns; ++number) {
      const std::int64_t column = (number * stride) - start;
      if (width == whole_columns || local_columns.contains(column)) {
        const std::int64_t at =
            (row * width) + (width == whole_columns ? column : local_columns[column]) - first_column;
        found.insert(found.end(), at >= 0 && at < elements ? 1 : 0, {number, at});
      }
    }
  }
  return found;
}

size_t row_dims_of(const Shape& shape) {
  // The last dimensions of a convolution's kernel or of a small image would make too many short rows.
  const std::int64_t least_columns = shape.size() > 3 ? 64 : 8;
  size_t dims = shape.size() - 1;
  for (std::int64_t columns = shape.back(); dims > 1 && columns < least_columns;) {
    columns *= shape[--dims];
  }
  return dims;
}

SketchKey SketchKey::of(std::int64_t index) {
  std::uint64_t bits = (static_cast<std::uint64_t>(index) + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  // Sizes that vary keep two equal errors from cancelling. With so few bits, a product with a float32 is exact.
  const double size = 0.75 + (static_cast<double>((bits >> 16U) & 0xFFFU) / 8192);
  return {.weight = (bits & 0x10000000U) == 0 ? size : -size,
          .multiplier = static_cast<std::uint32_t>(bits >> 32U) | 1U};
}

LineSums& LineSums::operator+=(const LineSums& other) {
  std::ranges::transform(sums, other.sums, sums.begin(), std::plus<>());
  std::ranges::transform(non_finite, other.non_finite, non_finite.begin(), std::plus<>());
  digest += other.digest;
  return *this;
}

void Sketch::add(const Sketch& other, double factor) {
  has_digests = false;
  sample.clear();
  sample_stride = 0;
  for (const Axis axis : kAxes) {
    lines[axis].resize(std::min(lines[axis].size(), other.lines[axis].size()));
    for (size_t i = 0; i < lines[axis].size(); ++i) {
      LineSums term = other.lines[axis][i];
      std::ranges::for_each(term.sums, [&](double& sum) { sum *= factor; });
      lines[axis][i] += term;
    }
  }
}

std::array<std::int64_t, 3> Sketch::non_finite() const {
  std::array<std::int64_t, 3> counts{};
  for (const LineSums& row : lines.rows) {
    std::ranges::transform(counts, row.non_finite, counts.begin(), std::plus<>());
  }
  return counts;
}

bool Sketch::is_zero() const {
  const LineSums zero;
  return std::ranges::all_of(
      lines.rows, [&](const LineSums& row) { return row.sums == zero.sums && row.non_finite == zero.non_finite; });
}

Sketch sketch_of(const TensorView& tensor, SketchFrame frame, std::int64_t sample_stride) {
  if (!is_floating(tensor.dtype) || tensor.numel() != frame.elements) {
    throw base::Error(fmt::format("sketch: the tensor has {} elements of {}, expected {} of a floating dtype",
                                  tensor.numel(), name_of(tensor.dtype), frame.elements));
  }
  const std::int64_t width = frame.lines(Axis::kColumns);
  const std::vector<Tile> tiles = cut_into_tiles(frame);
  std::vector<ByAxis<std::vector<LineSums>>> partials(tiles.size());
  base::for_each_chunk(tiles.size(), [&](size_t i) {
    const Tile& tile = tiles[i];
    partials[i] = sketch_tile({.dtype = tensor.dtype,
                               .data = tensor.address((tile.row * width) + tile.column - frame.first_column),
                               .row_stride = width,
                               .rows = std::span(frame.indices.rows).subspan(tile.row, tile.rows),
                               .first_column = frame.indices.columns[tile.column],
                               .columns = tile.columns});
  });
  Sketch sketch{.dtype = tensor.dtype, .frame = std::move(frame), .sample_stride = sample_stride};
  for (const Axis axis : kAxes) {
    sketch.lines[axis].resize(sketch.frame.lines(axis));
    for (size_t i = 0; i < tiles.size(); ++i) {
      auto line = sketch.lines[axis].begin() + (axis == Axis::kRows ? tiles[i].row : tiles[i].column);
      std::ranges::for_each(partials[i][axis], [&](const LineSums& part) { *line++ += part; });
    }
  }
  for (const auto& [number, at] : sketch.frame.sampled(sample_stride)) {
    sketch.sample.push_back(tensor.at(at));
  }
  return sketch;
}

}  // namespace rankwise::tensor
