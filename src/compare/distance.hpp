#pragma once

#include <cstdint>
#include <span>

#include "tensor/view.hpp"

namespace rankwise {

/// `count` consecutive elements of the actual tensor that correspond to as many of the expected one.
struct Span {
  std::int64_t actual = 0;
  std::int64_t expected = 0;
  std::int64_t count = 0;

  bool operator==(const Span&) const = default;
};

/// How far an actual tensor is from the expected one. With e = actual - expected, the sums run over the elements at
/// which both are finite. Elements that are both NaN, or the same infinity, are equal.
struct Distance {
  std::int64_t count = 0;
  double error2 = 0;            ///< Sum of e * e.
  double expected2 = 0;         ///< Sum of expected * expected.
  double drift = 0;             ///< Sum of e * expected, so the best factor between the two is 1 + drift / expected2.
  double row_error2 = 0;        ///< The largest sum of e * e within one row.
  double row_expected2 = 0;     ///< The largest sum of expected * expected within one row.
  std::int64_t non_finite = 0;  ///< Unequal elements of which one or both are not finite.
  std::int64_t expected_non_finite = 0;  ///< Elements of the expected tensor that are not finite, equal or not.
  bool same_bits = true;                 ///< The dtypes and all compared bytes are equal.

  /// Adds the distance of other elements.
  Distance& operator+=(const Distance& other);
};

/// The distance over `spans`, which must lie inside both tensors and be sorted by `expected`. A row is `row_length`
/// consecutive elements of the expected tensor, counted from its start. The dtypes may differ. Large inputs are
/// spread over threads; the result does not depend on their number. Thread-safe, and safe after a fork.
Distance distance(const TensorView& actual, const TensorView& expected, std::span<const Span> spans,
                  std::int64_t row_length);

/// The length of the rows by which a tensor is judged: its last dimension, or the whole of a vector.
inline std::int64_t row_length_of(const Shape& shape) { return shape.empty() || shape.back() == 0 ? 1 : shape.back(); }

/// The distance between two tensors of equal size, by the rows of the expected one.
Distance distance(const TensorView& actual, const TensorView& expected);

}  // namespace rankwise
