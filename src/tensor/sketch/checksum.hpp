#pragma once

#include "tensor/view.hpp"

namespace rankwise::tensor {

/// From the most ordinary up.
enum class Finiteness : std::uint8_t { kFinite, kInfinite, kNaN };

struct Checksum {
  std::uint64_t digest = 0;                ///< Changes with any one bit, and is the same on every processor.
  Finiteness worst = Finiteness::kFinite;  ///< Of the elements, if they are float16, bfloat16, float32 or float64.
};

/// Reads the tensor once, on the calling thread, at the speed of memory.
Checksum checksum_of(const TensorView& tensor);

}  // namespace rankwise::tensor
