#pragma once

#include "tensor/source.hpp"

namespace rankwise::tensor {

struct BitComparison {
  bool equal = true;
  bool has_nan = false;  ///< Set only if `equal`.
};

/// Tests two thread-safe sources of one shape and dtype for equal bits. Stops at the first difference.
BitComparison compare_bits(const TensorSource& actual, const TensorSource& expected);

}  // namespace rankwise::tensor
