#pragma once

#include <algorithm>
#include <cstdint>

namespace rankwise::tensor {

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

  /// Merges in the distance over a disjoint set of elements.
  Distance& operator+=(const Distance& other) {
    count += other.count;
    error2 += other.error2;
    expected2 += other.expected2;
    drift += other.drift;
    row_error2 = std::max(row_error2, other.row_error2);
    row_expected2 = std::max(row_expected2, other.row_expected2);
    non_finite += other.non_finite;
    expected_non_finite += other.expected_non_finite;
    same_bits = same_bits && other.same_bits;
    return *this;
  }
};

}  // namespace rankwise::tensor
