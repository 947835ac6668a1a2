#include "tensor/sketch/sketch_kernel.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

// Highway includes this file again for each instruction set, and its two headers must come in this order.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/sketch/sketch_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace rankwise::tensor::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Rows that add to the same sum of each column are read together, which saves most loads and stores of those sums.
constexpr int kRowsAtOnce = 4;
constexpr int kMostLanes = 16;

using Words = hn::CappedTag<std::uint32_t, kMostLanes>;

// A 16-bit element is far coarser than a sum in float32, which takes half the time.
template <DType kType>
using Real = std::conditional_t<kType == DType::kF32, double, float>;
template <typename Number>
using Reals = hn::Repartition<Number, Words>;

template <DType kType>
constexpr std::int64_t kWidth = kType == DType::kF32 ? 4 : 2;

template <DType kType, typename D>
HWY_INLINE hn::Vec<D> load_floats(D floats, const std::byte* data) {
  const hn::Rebind<std::uint32_t, D> words;
  [[maybe_unused]] const hn::Rebind<std::uint16_t, D> halves;
  if constexpr (kType == DType::kF32) {
    return hn::BitCast(floats, hn::LoadU(words, reinterpret_cast<const std::uint32_t*>(data)));
  } else if constexpr (kType == DType::kBF16) {
    const auto bits = hn::LoadU(halves, reinterpret_cast<const std::uint16_t*>(data));
    return hn::BitCast(floats, hn::ShiftLeft<16>(hn::PromoteTo(words, bits)));
  } else {
    const auto bits = hn::LoadU(halves, reinterpret_cast<const std::uint16_t*>(data));
    auto values = hn::PromoteTo(floats, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
#if !HWY_ARCH_X86 || HWY_TARGET > HWY_AVX2 || defined(HWY_DISABLE_F16C)
    // Highway's emulated conversion may turn infinities and NaNs into numbers above the largest float16.
    values = hn::IfThenElse(hn::Gt(hn::Abs(values), hn::Set(floats, 65504.0F)),
                            hn::Set(floats, std::numeric_limits<float>::quiet_NaN()), values);
#endif
    return values;
  }
}

/// What the rows of a tile share: each column's key, and its sums so far.
template <typename Number>
struct Columns {
  std::vector<Number> weights;
  std::vector<std::uint32_t> multipliers;
  std::array<std::vector<Number>, kSketchSums> sums;
  std::vector<std::uint32_t> digests;
};

/// A row whose key is zero only fills a group.
struct Row {
  const std::byte* data = nullptr;
  SketchKey key;
  LineSums* line = nullptr;
};
using RowGroup = std::array<Row, kRowsAtOnce>;

template <DType kType, typename V>
HWY_INLINE void add_values(const Row& row, std::int64_t column, V weights, V& row_sums, V& column_sums) {
  const Reals<Real<kType>> d;
  const auto floats = load_floats<kType>(hn::Rebind<float, decltype(d)>(), row.data + (column * kWidth<kType>));
  V values;
  if constexpr (kType == DType::kF32) {
    values = hn::PromoteTo(d, floats);
  } else {
    values = floats;
  }
  row_sums = hn::MulAdd(values, weights, row_sums);
  column_sums = hn::MulAdd(values, hn::Set(d, static_cast<Real<kType>>(row.key.weight)), column_sums);
}

template <DType kType, typename V>
HWY_INLINE void add_words(const Row& row, std::int64_t column, V multipliers, V& row_digest, V& column_digests) {
  const Words w;
  V words = hn::BitCast(w, load_floats<kType>(hn::Rebind<float, Words>(), row.data + (column * kWidth<kType>)));
  words = hn::Xor(words, hn::ShiftRight<16>(words));
  row_digest = hn::Add(row_digest, hn::Mul(words, multipliers));
  column_digests = hn::Add(column_digests, hn::Mul(words, hn::Set(w, row.key.multiplier)));
}

// The first lane of `sums` is that of the column `first_column` of the whole.
template <typename Number, typename V>
HWY_INLINE void add_lanes(V sums, std::int64_t first_column, LineSums& line) {
  std::array<Number, kMostLanes> lanes{};
  hn::StoreU(sums, Reals<Number>(), lanes.data());
  for (size_t lane = 0; lane < hn::Lanes(Reals<Number>()); ++lane) {
    line.sums[(static_cast<size_t>(first_column) + lane) % kSketchSums] += lanes[lane];
  }
}

// `count` is a multiple of the lanes of Words. `next` is the distance in bytes to the rows that are read next.
template <DType kType>
HWY_NOINLINE void add_rows(const RowGroup& rows, std::int64_t first_column, std::int64_t count, std::int64_t next,
                           Real<kType>* HWY_RESTRICT sums, Columns<Real<kType>>& columns) {
  const Reals<Real<kType>> d;
  const Words w;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  const RowGroup group = rows;
  const Real<kType>* HWY_RESTRICT weights = columns.weights.data();
  const std::uint32_t* HWY_RESTRICT multipliers = columns.multipliers.data();
  std::uint32_t* HWY_RESTRICT digests = columns.digests.data();
  auto sums0 = hn::Zero(d), sums1 = sums0, sums2 = sums0, sums3 = sums0;  // NOLINT(readability-isolate-declaration)
  auto later0 = sums0, later1 = sums0, later2 = sums0, later3 = sums0;    // NOLINT(readability-isolate-declaration)
  auto digest0 = hn::Zero(w), digest1 = digest0, digest2 = digest0,
       digest3 = digest0;  // NOLINT(readability-isolate-declaration)
  const auto add_vector = [&](std::int64_t at, auto& first, auto& second, auto& third, auto& fourth) HWY_ATTR {
    const auto weight = hn::LoadU(d, weights + at);
    auto sum = hn::LoadU(d, sums + at);
    add_values<kType>(group[0], at, weight, first, sum);
    add_values<kType>(group[1], at, weight, second, sum);
    add_values<kType>(group[2], at, weight, third, sum);
    add_values<kType>(group[3], at, weight, fourth, sum);
    hn::StoreU(sum, d, sums + at);
  };
  for (std::int64_t at = 0; at < count; at += static_cast<std::int64_t>(hn::Lanes(w))) {
    for (const Row& row : group) {
      __builtin_prefetch(row.data + (at * kWidth<kType>)+next);
    }
    add_vector(at, sums0, sums1, sums2, sums3);
    // A vector of two lanes holds only half of a row's sums.
    if (kType == DType::kF32 && lanes % kSketchSums == 0) {
      add_vector(at + lanes, sums0, sums1, sums2, sums3);
    } else if (kType == DType::kF32) {
      add_vector(at + lanes, later0, later1, later2, later3);
    }
    const auto multiplier = hn::LoadU(w, multipliers + at);
    auto digest = hn::LoadU(w, digests + at);
    add_words<kType>(group[0], at, multiplier, digest0, digest);
    add_words<kType>(group[1], at, multiplier, digest1, digest);
    add_words<kType>(group[2], at, multiplier, digest2, digest);
    add_words<kType>(group[3], at, multiplier, digest3, digest);
    hn::StoreU(digest, w, digests + at);
  }
  const auto finish = [&](const Row& row, auto first, auto later, auto digest) HWY_ATTR {
    add_lanes<Real<kType>>(first, first_column, *row.line);
    if (lanes % kSketchSums != 0) {
      add_lanes<Real<kType>>(later, first_column + lanes, *row.line);
    }
    row.line->digest += hn::GetLane(hn::SumOfLanes(w, digest));
  };
  finish(group[0], sums0, later0, digest0);
  finish(group[1], sums1, later1, digest1);
  finish(group[2], sums2, later2, digest2);
  finish(group[3], sums3, later3, digest3);
}

template <typename Number>
Columns<Number> columns_of(const SketchTile& tile) {
  const auto count = static_cast<size_t>(tile.columns);
  Columns<Number> columns{.weights = std::vector<Number>(count),
                          .multipliers = std::vector<std::uint32_t>(count),
                          .digests = std::vector<std::uint32_t>(count)};
  columns.sums.fill(columns.weights);
  for (std::int64_t column = 0; column < tile.columns; ++column) {
    const SketchKey key = SketchKey::of(tile.first_column + column);
    columns.weights[column] = static_cast<Number>(key.weight);
    columns.multipliers[column] = key.multiplier;
  }
  return columns;
}

template <DType kType>
ByAxis<std::vector<LineSums>> sketch_vectors(const SketchTile& tile) {
  ByAxis<std::vector<LineSums>> lines{std::vector<LineSums>(tile.rows.size()), std::vector<LineSums>(tile.columns)};
  auto columns = columns_of<Real<kType>>(tile);
  const std::int64_t stride = tile.row_stride * kWidth<kType>;
  std::array<RowGroup, kSketchSums> groups{};
  std::array<int, kSketchSums> sizes{};
  LineSums unused;
  const auto add_group = [&](size_t sum) {
    std::fill(groups[sum].begin() + sizes[sum], groups[sum].end(), Row{groups[sum][0].data, {}, &unused});
    const std::int64_t next = stride * (sum + 1 == kSketchSums ? (kSketchSums * (kRowsAtOnce - 1)) + 1 : 1);
    add_rows<kType>(groups[sum], tile.first_column, tile.columns, next, columns.sums[sum].data(), columns);
    sizes[sum] = 0;
  };
  for (std::int64_t row = 0; row < std::ssize(tile.rows); ++row) {
    const auto sum = static_cast<size_t>(tile.rows[row] % kSketchSums);
    groups[sum][sizes[sum]++] = {tile.data + (row * stride), SketchKey::of(tile.rows[row]), &lines.rows[row]};
    if (sizes[sum] == kRowsAtOnce) {
      add_group(sum);
    }
  }
  for (size_t sum = 0; sum < kSketchSums; ++sum) {
    if (sizes[sum] > 0) {
      add_group(sum);
    }
    for (std::int64_t column = 0; column < tile.columns; ++column) {
      lines.columns[column].sums[sum] = columns.sums[sum][column];
      lines.columns[column].digest = columns.digests[column];
    }
  }
  return lines;
}

bool are_finite(const std::vector<LineSums>& lines) {
  return std::ranges::all_of(lines, [](const LineSums& line) {
    return std::isfinite(line.sums[0] + line.sums[1] + line.sums[2] + line.sums[3]);
  });
}

ByAxis<std::vector<LineSums>> sketch_with_vectors(const SketchTile& tile) {
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(Words()));
  SketchTile body = tile;
  body.columns -= tile.columns % lanes;
  const bool has_kernel = tile.dtype == DType::kF32 || tile.dtype == DType::kBF16 || tile.dtype == DType::kF16;
  if (!has_kernel || body.columns == 0 || lanes < kSketchSums) {
    return sketch_tile_scalar(tile);
  }
  ByAxis<std::vector<LineSums>> lines = tile.dtype == DType::kF32    ? sketch_vectors<DType::kF32>(body)
                                        : tile.dtype == DType::kBF16 ? sketch_vectors<DType::kBF16>(body)
                                                                     : sketch_vectors<DType::kF16>(body);
  if (!are_finite(lines.rows) || !are_finite(lines.columns)) {
    return sketch_tile_scalar(tile);
  }
  if (body.columns < tile.columns) {
    SketchTile tail = tile;
    tail.data += static_cast<size_t>(body.columns) * size_of(tile.dtype);
    tail.first_column += body.columns;
    tail.columns -= body.columns;
    const ByAxis<std::vector<LineSums>> rest = sketch_tile_scalar(tail);
    lines.columns.insert(lines.columns.end(), rest.columns.begin(), rest.columns.end());
    for (size_t row = 0; row < lines.rows.size(); ++row) {
      lines.rows[row] += rest.rows[row];
    }
  }
  return lines;
}

}  // namespace
}  // namespace rankwise::tensor::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::tensor {

HWY_EXPORT(sketch_with_vectors);

ByAxis<std::vector<LineSums>> sketch_tile(const SketchTile& tile) {
  return HWY_DYNAMIC_DISPATCH(sketch_with_vectors)(tile);
}

}  // namespace rankwise::tensor
#endif
