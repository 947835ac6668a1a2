#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "tensor/source.hpp"

// Elementwise comparison under rtol and atol, with statistics of the elements that fail.
namespace rankwise::tensor {

/// An element is close when |actual - expected| <= atol + rtol * |expected|. Each operation is rounded as torch.isclose
/// rounds it on a CPU, so that both decide alike at the boundary.
struct Tolerance {
  double rtol = 0;
  double atol = 0;
  bool equal_nan = false;
  /// The dtype in which integers are tested, which in PyTorch is the default dtype. If empty, the test is exact.
  std::optional<DType> integer_arithmetic = DType::kF32;
};

/// torch.testing.assert_close's default for `dtype`.
Tolerance default_tolerance(DType dtype);

struct Element {
  std::int64_t index = 0;  ///< Counted in row-major order.
  Value actual;
  Value expected;
};

/// The largest difference among the wrong elements, and the first element that has it. NaN counts as the largest.
struct MaxDifference {
  long double value = 0;  ///< Rounded as PyTorch's message rounds it, except that integers never overflow.
  std::int64_t index = 0;
};

/// Sums over elements whose difference d = actual - expected is finite. A complex element counts as its two parts.
struct Sums {
  std::int64_t count = 0;
  double error = 0;      ///< Of d.
  double error2 = 0;     ///< Of d * d.
  double expected2 = 0;  ///< Of expected * expected.
  double drift = 0;      ///< Of d * expected, so the best factor between the two is 1 + drift / expected2.
};

/// Which positions along one dimension hold a wrong element.
struct AxisMask {
  std::int64_t first = 0;        ///< Exact.
  std::int64_t last = 0;         ///< Exact and inclusive.
  std::int64_t granularity = 1;  ///< Positions per flag: a power of two, and 1 up to a size of 65,536 positions.
  std::vector<std::uint8_t> flags;
};

/// Statistics that can be merged across blocks. The sums of float32 and narrower dtypes are good to about six digits.
struct ErrorStats {
  std::int64_t wrong = 0;
  MaxDifference absolute;
  MaxDifference relative;
  Sums all;
  Sums of_wrong;

  // Counts among the wrong elements.
  std::int64_t actual_zero = 0;
  std::int64_t expected_zero = 0;
  std::int64_t actual_nan = 0;
  std::int64_t expected_nan = 0;
  std::int64_t both_nan = 0;  ///< Included in both counts above. equal_nan would let these pass.
  std::int64_t infinite = 0;  ///< Neither value is NaN, and their difference is infinite.

  /// The least tolerances that would pass, with no margin for the rounding of the tolerance itself.
  double needed_atol = 0;
  double needed_rtol = 0;

  /// The most significand bits that any finite element of each tensor uses: 8 if it went through bfloat16, at most 11
  /// through float16, 24 through float32. Zero for integers.
  int actual_digits = 0;
  int expected_digits = 0;
};

/// The result of comparing two tensors. If `wrong` is zero, only `count` and the `changed` flags are filled in.
struct Mismatch : ErrorStats {
  std::int64_t count = 0;

  /// Two passes over a tensor read different values. Then the tensors are not close, even if `wrong` is zero.
  bool changed = false;
  bool actual_changed = false;  ///< Both may be false despite `changed`, if it is not known which tensor changed.
  bool expected_changed = false;

  std::int64_t first = 0;  ///< The index of the first wrong element.

  /// Each is enough for every element to pass, rounding included, with the other tolerance unchanged. Infinite where no
  /// value is enough.
  double passing_atol = 0;
  double passing_rtol = 0;

  std::vector<AxisMask> masks;   ///< One for each dimension.
  std::vector<Element> samples;  ///< Up to 256 wrong elements from all over the tensor, sorted by index.

  [[nodiscard]] bool close() const { return wrong == 0 && !changed; }
};

struct MismatchOptions {
  /// Called if some elements are wrong, before the pass that checks whether the tensors changed. So whatever it reads
  /// from them can be trusted unless the result says `changed`.
  std::function<void(const Mismatch&)> on_mismatch{};
  /// Read everything twice even if all is close, because the caller suspects a concurrent write.
  bool always_reread = false;
};

/// Compares two tensors, and throws Error unless they have one shape and dtype. All statistics come from a single pass
/// and do not depend on the number of threads. The extra memory is bounded. Thread-safe, and safe after a fork.
Mismatch find_mismatch(const TensorSource& actual, const TensorSource& expected, const Tolerance& tolerance,
                       const MismatchOptions& options = {});

}  // namespace rankwise::tensor
