#pragma once

#include <span>

#include "tensor/sketch/sketch.hpp"

// The vector kernel behind `sketch_of`.
namespace rankwise::tensor {

/// A rectangle of a matrix, which need not be aligned.
struct SketchTile {
  DType dtype = DType::kF32;
  const std::byte* data = nullptr;
  std::int64_t row_stride = 0;         ///< In elements.
  std::span<const std::int64_t> rows;  ///< Their indices in the whole.
  std::int64_t first_column = 0;       ///< In the whole, where the others follow it.
  std::int64_t columns = 0;
};

ByAxis<std::vector<LineSums>> sketch_tile(const SketchTile& tile);

/// The same by a scalar loop, which also takes float64 and elements that are not finite.
ByAxis<std::vector<LineSums>> sketch_tile_scalar(const SketchTile& tile);

/// Makes a digest of a float64's two halves.
inline constexpr std::uint32_t kHighWordMultiplier = 0x9E3779B1U;

}  // namespace rankwise::tensor
