#pragma once

#include <algorithm>

#include "tensor/distance.hpp"
#include "tensor/dtype.hpp"

// When a weight counts as changed. The recorder and the judge must agree on this.
namespace rankwise::check::tuning {

/// The least error allowed in a weight, in unit roundoffs: an optimizer rounds a stored weight once more.
inline constexpr double kWeightFloor = 2;

/// Whether a weight's `change` is more than rounding can make or withhold. A 32-bit weight must move by four times the
/// floor. A 16-bit one may never do that, so it must move as if 16 elements, or a quarter of them, had changed.
inline bool is_real_change(const tensor::Distance& change, tensor::DType dtype) {
  const double unit = kWeightFloor * tensor::unit_roundoff(dtype);
  const double share = tensor::size_of(dtype) > 2 ? 16 : std::min(0.25, 16 / static_cast<double>(change.count));
  return change.non_finite > 0 || change.error2 > share * unit * unit * change.expected2;
}

}  // namespace rankwise::check::tuning
