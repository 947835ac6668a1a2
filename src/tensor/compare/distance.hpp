#pragma once

#include <cstdint>
#include <span>

#include "tensor/distance.hpp"
#include "tensor/view.hpp"

// Measures the Distance between two tensors in memory, or between corresponding parts of them.
namespace rankwise::tensor {

/// `count` consecutive elements of the actual tensor that correspond to as many of the expected one.
struct Span {
  std::int64_t actual = 0;
  std::int64_t expected = 0;
  std::int64_t count = 0;

  bool operator==(const Span&) const = default;
};

/// The distance over `spans`, which must lie inside both tensors and be sorted by `expected`. A row is `row_length`
/// consecutive elements of the expected tensor, counted from its start. The dtypes may differ. Large inputs are
/// spread over threads; the result does not depend on their number. Thread-safe, and safe after a fork.
Distance distance(const TensorView& actual, const TensorView& expected, std::span<const Span> spans,
                  std::int64_t row_length);

/// The length of a tensor's rows, which is its last dimension.
inline std::int64_t row_length_of(const Shape& shape) { return shape.empty() || shape.back() == 0 ? 1 : shape.back(); }

/// The distance between two tensors with equally many elements, using the rows of `expected`.
Distance distance(const TensorView& actual, const TensorView& expected);

}  // namespace rankwise::tensor
