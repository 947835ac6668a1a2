#pragma once

#include "tensor/source.hpp"

namespace rankwise::tensor {

struct BitComparison {
  bool equal = true;
  bool has_nan = false;  ///< Known only when they are equal.
};

/// Whether two thread-safe sources of one shape and dtype hold the same bits. Stops at the first difference.
BitComparison compare_bits(const TensorSource& a, const TensorSource& b);

}  // namespace rankwise::tensor
