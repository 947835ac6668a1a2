#include <bit>
#include <cmath>
#include <cstring>

#include "tensor/sketch/sketch_kernel.hpp"

namespace rankwise::tensor {
namespace {

// The 32 bits by which an element enters a digest. Equal values give equal words in 16 and 32 bits.
std::uint32_t word_of(DType dtype, const std::byte* data, std::int64_t index, double value) {
  auto word = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (dtype == DType::kF64) {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    word = static_cast<std::uint32_t>(bits) + (static_cast<std::uint32_t>(bits >> 32U) * kHighWordMultiplier);
  } else if (dtype == DType::kF32) {  // A conversion would change a signalling NaN.
    std::memcpy(&word, data + (static_cast<size_t>(index) * sizeof(word)), sizeof(word));
  }
  return word ^ (word >> 16U);
}

void add_element(double value, std::uint32_t word, std::int64_t index, const SketchKey& key, LineSums& line) {
  line.digest += word * key.multiplier;
  if (std::isfinite(value)) {
    line.sums[index % kSketchSums] += value * key.weight;
  } else {
    ++line.non_finite[std::isnan(value) ? 0 : (value > 0 ? 1 : 2)];
  }
}

}  // namespace

ByAxis<std::vector<LineSums>> sketch_tile_scalar(const SketchTile& tile) {
  ByAxis<std::vector<LineSums>> lines{std::vector<LineSums>(tile.rows.size()), std::vector<LineSums>(tile.columns)};
  std::vector<SketchKey> keys(tile.columns);
  for (std::int64_t column = 0; column < tile.columns; ++column) {
    keys[column] = SketchKey::of(tile.first_column + column);
  }
  for (std::int64_t row = 0; row < std::ssize(tile.rows); ++row) {
    const SketchKey key = SketchKey::of(tile.rows[row]);
    for (std::int64_t column = 0; column < tile.columns; ++column) {
      const std::int64_t index = (row * tile.row_stride) + column;
      const double value = load(tile.dtype, tile.data, index);
      const std::uint32_t word = word_of(tile.dtype, tile.data, index, value);
      add_element(value, word, tile.first_column + column, keys[column], lines.rows[row]);
      add_element(value, word, tile.rows[row], key, lines.columns[column]);
    }
  }
  return lines;
}

}  // namespace rankwise::tensor
