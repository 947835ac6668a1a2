#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "tensor/source.hpp"

namespace rankwise::tensor {

/// An element is close when |actual - expected| <= atol + rtol * |expected|. Each step of that is rounded as
/// torch.isclose rounds it on a CPU, so that the two agree on the tolerance's edge.
struct Tolerance {
  double rtol = 0;
  double atol = 0;
  bool equal_nan = false;
  /// PyTorch holds unequal integers against a tolerance in its default dtype. Without one, the arithmetic is exact.
  std::optional<DType> integer_arithmetic = DType::kF32;
};

/// torch.testing.assert_close's default for `dtype`.
Tolerance default_tolerance(DType dtype);

struct Element {
  std::int64_t index = 0;  ///< Counted in row-major order.
  Value actual;
  Value expected;
};

/// The first of the wrong elements whose difference is greatest, NaN being greatest of all.
struct Greatest {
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
struct Spread {
  std::int64_t first = 0;  ///< Exact.
  std::int64_t last = 0;   ///< Exact and inclusive.
  std::int64_t grain = 1;  ///< Positions per flag: a power of two, and 1 up to a size of 65,536.
  std::vector<std::uint8_t> flags;
};

/// What one reading of two tensors found. Beyond `count` and `changed`, it is filled in only when `wrong` is not zero.
/// The sums of float32 and narrower dtypes are good to about six digits.
struct Mismatch {
  std::int64_t count = 0;
  std::int64_t wrong = 0;

  /// Two readings of a tensor differed. Then nothing can be called close, even if `wrong` is zero.
  bool changed = false;
  bool actual_changed = false;  ///< With `changed`, both may be false when it is not known which one did.
  bool expected_changed = false;

  std::int64_t first = 0;  ///< The index of the first wrong element.
  Greatest absolute;
  Greatest relative;
  Sums all;
  Sums of_wrong;

  // Counts among the wrong elements.
  std::int64_t actual_zero = 0;
  std::int64_t expected_zero = 0;
  std::int64_t actual_nan = 0;
  std::int64_t expected_nan = 0;
  std::int64_t both_nan = 0;  ///< These are in both counts above. equal_nan would let them pass.
  std::int64_t infinite = 0;  ///< Neither is NaN, and their difference is infinite.

  /// Each is enough for every element to pass, rounding included, with the other tolerance as it is. Infinite where no
  /// value is enough.
  double passing_atol = 0;
  double passing_rtol = 0;

  /// The most significant bits that any finite element of each tensor uses: 8 if it went through bfloat16, at most 11
  /// through float16, 24 through float32. Zero for integers.
  int actual_digits = 0;
  int expected_digits = 0;

  std::vector<Spread> spread;    ///< By dimension.
  std::vector<Element> samples;  ///< Up to 256 wrong elements from all over the tensor, by index.

  [[nodiscard]] bool close() const { return wrong == 0 && !changed; }
};

struct Inquiry {
  /// Called when some elements are wrong, before the tensors are read again to see whether they changed. So whatever it
  /// reads from them can be trusted unless the result says `changed`.
  std::function<void(const Mismatch&)> examine{};
  /// Read everything twice even if all is close, because the caller suspects a writer.
  bool suspicious = false;
};

/// Compares two tensors of one shape and dtype, or throws Error. Every figure comes from a single reading, none depends
/// on the number of threads, and the extra memory is bounded. Thread-safe, and safe after a fork.
Mismatch find_mismatch(const TensorSource& actual, const TensorSource& expected, const Tolerance& tolerance,
                       const Inquiry& inquiry = {});

}  // namespace rankwise::tensor
