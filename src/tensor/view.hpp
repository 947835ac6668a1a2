#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "tensor/dtype.hpp"

namespace rankwise::tensor {

using Shape = std::vector<std::int64_t>;

inline std::int64_t numel_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

/// A non-owning view of a contiguous, row-major tensor.
struct TensorView {
  DType dtype = DType::kF32;
  Shape shape;
  const std::byte* data = nullptr;

  [[nodiscard]] std::int64_t numel() const { return numel_of(shape); }
  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(numel()) * size_of(dtype); }
  [[nodiscard]] double at(std::int64_t index) const { return load(dtype, data, index); }
  [[nodiscard]] const std::byte* address(std::int64_t index) const {
    return data + (static_cast<size_t>(index) * size_of(dtype));
  }
};

}  // namespace rankwise::tensor
