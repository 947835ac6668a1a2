#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "tensor/compare/closeness.hpp"

namespace rankwise::tensor {

/// A private copy of some elements of both tensors, so that all figures about them come from one reading.
struct Block {
  static constexpr std::int64_t kCapacity = 2048;
  /// The capacity is a multiple of this, which is a multiple of every vector's lanes. Zeros pad a block up to it.
  static constexpr std::int64_t kPadding = 64;

  alignas(64) std::array<std::byte, kCapacity * 16> actual;
  alignas(64) std::array<std::byte, kCapacity * 16> expected;
  std::int64_t count = 0;
  /// What will be copied next from each tensor, to be fetched while this block is worked on. Never dereferenced.
  std::array<const std::byte*, 2> ahead{actual.data(), expected.data()};
};

/// The figures of Mismatch that add up. Indices count from the start of whatever was tallied.
struct Tally {
  std::int64_t wrong = 0;
  Greatest absolute;
  Greatest relative;
  Sums all;
  Sums of_wrong;
  std::int64_t actual_zero = 0;
  std::int64_t expected_zero = 0;
  std::int64_t actual_nan = 0;
  std::int64_t expected_nan = 0;
  std::int64_t both_nan = 0;
  std::int64_t infinite = 0;
  /// With no allowance yet for the rounding of the tolerance itself.
  double needed_atol = 0;
  double needed_rtol = 0;
  int actual_digits = 0;
  int expected_digits = 0;
};

/// Whether |actual - expected| <= atol + rtol * |expected| holds for all elements, and all are finite. The caller
/// leaves a margin for rounding. The data need not be aligned.
using Screen = bool (*)(const std::byte* actual, const std::byte* expected, std::int64_t count, double rtol,
                        double atol);

/// Up to these, the tolerance of a finite value is finite in every dtype.
inline constexpr double kModestRtol = 0.5;
inline constexpr double kModestAtol = 16384;

struct Criterion {
  double rtol = 0;
  double atol = 0;  ///< A value of the dtype.
  bool equal_nan = false;
  /// The greatest differences so far. A smaller one need not be given its index.
  long double absolute_bar = 0;
  long double relative_bar = 0;
};

/// Tallies a block, and sets a byte of `wrong` to 1 or 0 for each element. Returns nothing when
/// the squares of the values leave the range of float32.
using Tallier = std::optional<Tally> (*)(const Block& block, const Criterion& criterion, std::uint8_t* wrong);

struct CloseKernels {
  Screen screen = nullptr;
  Tallier tally = nullptr;
  /// Tells two readings of the same bytes apart. Its value depends on the processor.
  std::uint64_t (*checksum)(const std::byte* data, size_t bytes) = nullptr;
};

/// The best kernels that this processor has. The first two are null except for floating dtypes of 16 bits or more.
CloseKernels close_kernels_for(DType dtype);

/// What a Tallier does, one element at a time and for any dtype.
Tally tally_slowly(DType dtype, const Block& block, const Tolerance& tolerance, std::uint8_t* wrong);

/// Whether `value` beats `best` as the greatest difference.
inline bool exceeds(long double value, long double best) { return !(value <= best) && !std::isnan(best); }

}  // namespace rankwise::tensor
