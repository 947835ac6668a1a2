#pragma once

#include <optional>
#include <span>

#include "tensor/io/safetensors.hpp"
#include "tensor/sketch/sketch_distance.hpp"

namespace rankwise::check {

/// What is known of a tensor: all its elements, its sketch, or both.
struct StoredValues {
  tensor::Shape shape;
  std::optional<tensor::Tensor> whole;
  std::optional<tensor::Sketch> sketch;

  /// The counts of NaN, inf and -inf.
  [[nodiscard]] std::array<std::int64_t, 3> non_finite() const;
  /// The squared norm of the finite elements, or an estimate of it.
  [[nodiscard]] double squared_norm() const;
  /// All elements, or else the sketch's sample of them. Valid as long as this is.
  [[nodiscard]] tensor::TensorView some_elements() const;
};

/// Exact if both are whole, and otherwise estimated. Nothing if the sketches cannot be held against each other over
/// `spans`, which are as for tensor::distance.
std::optional<tensor::Distance> distance_over(const StoredValues& actual, const StoredValues& reference,
                                              std::span<const tensor::Span> spans);

/// The same over all elements of two tensors that have equally many.
std::optional<tensor::Distance> distance_between(const StoredValues& actual, const StoredValues& reference);

}  // namespace rankwise::check
