#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "tensor/compare/closeness.hpp"

// The inner loops of find_mismatch: vector kernels, and the scalar loop that defines their results.
namespace rankwise::tensor {

/// A private copy of a run of both tensors, so that its statistics stay consistent under a concurrent write.
struct Block {
  static constexpr std::int64_t kCapacity = 2048;
  /// A block is padded with zeros to a multiple of this, which divides the capacity and is a multiple of any vector's
  /// lanes.
  static constexpr std::int64_t kPadding = 64;

  alignas(64) std::array<std::byte, kCapacity * 16> actual;
  alignas(64) std::array<std::byte, kCapacity * 16> expected;
  std::int64_t count = 0;
  /// The addresses of the next block in each tensor, to prefetch. Never dereferenced.
  std::array<const std::byte*, 2> next{actual.data(), expected.data()};
};

/// Whether |actual - expected| <= atol + rtol * |expected| holds for all elements, and all are finite. The caller
/// leaves a margin for rounding. The data need not be aligned.
using WithinKernel = bool (*)(const std::byte* actual, const std::byte* expected, std::int64_t count, double rtol,
                              double atol);

/// Up to these limits, the tolerance of a finite value is finite in every dtype.
inline constexpr double kMaxFastRtol = 0.5;
inline constexpr double kMaxFastAtol = 16384;

struct KernelOptions {
  double rtol = 0;
  double atol = 0;  ///< Already rounded to the dtype.
  bool equal_nan = false;
  /// The largest differences so far. The kernel need not find the index of a smaller one.
  long double max_absolute = 0;
  long double max_relative = 0;
};

/// Measures a block, with indices that count from its start, and sets each element's byte of `wrong` to 1 or 0. Returns
/// nothing if the squares of the values leave the range of float32.
using StatsKernel = std::optional<ErrorStats> (*)(const Block& block, const KernelOptions& options,
                                                  std::uint8_t* wrong);

struct CloseKernels {
  WithinKernel all_within = nullptr;
  StatsKernel stats = nullptr;
  /// Detects that bytes changed between two passes. Its value depends on the processor.
  std::uint64_t (*checksum)(const std::byte* data, size_t bytes) = nullptr;
};

/// The best kernels that this processor has. The first two are null except for floating dtypes of 16 bits or more.
CloseKernels close_kernels_for(DType dtype);

/// The scalar equivalent of a StatsKernel, for any dtype.
ErrorStats scalar_stats(DType dtype, const Block& block, const Tolerance& tolerance, std::uint8_t* wrong);

/// Whether `value` is a larger difference than `best`, with NaN as the largest.
inline bool exceeds(long double value, long double best) { return !(value <= best) && !std::isnan(best); }

}  // namespace rankwise::tensor
