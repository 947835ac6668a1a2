#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tensor/view.hpp"

// A sketch stands for a tensor that is too large to keep. It sees the tensor as a matrix, and holds a few weighted sums
// of each row and each column, which are both called lines. The weights follow from an element's index in the whole
// tensor, so the sketches of shards and of partial sums add up. docs/reference/formats.md defines them.
namespace rankwise::tensor {

/// An element is added to one of this many sums of its line.
inline constexpr int kSketchSums = 4;

enum class Axis : std::uint8_t { kRows, kColumns };
inline constexpr std::array kAxes{Axis::kRows, Axis::kColumns};

/// A value for the rows and one for the columns.
template <typename Value>
struct ByAxis {
  Value rows{};
  Value columns{};

  Value& operator[](Axis axis) { return axis == Axis::kRows ? rows : columns; }
  const Value& operator[](Axis axis) const { return axis == Axis::kRows ? rows : columns; }
  bool operator==(const ByAxis&) const = default;
};

inline Axis other_axis(Axis axis) { return axis == Axis::kRows ? Axis::kColumns : Axis::kRows; }

/// Where a tensor's elements lie in the matrix of the whole tensor.
struct SketchFrame {
  ByAxis<std::vector<std::int64_t>> indices;  ///< Of each line in the whole.
  size_t row_dims = 1;                        ///< The leading dimensions that make up the rows.
  std::int64_t whole_columns = 0;
  std::int64_t elements = 0;
  /// A part of a flattened tensor begins at this column of its first row, and may end within its last.
  std::int64_t first_column = 0;

  /// The frame of a tensor that is all of its whole.
  static SketchFrame of(const Shape& shape, size_t row_dims);

  [[nodiscard]] std::int64_t lines(Axis axis) const { return std::ssize(indices[axis]); }
  [[nodiscard]] std::int64_t elements_in(Axis axis, std::int64_t line) const;
  /// The elements whose index in the flattened whole is a multiple of `stride`: that multiple, and the local index.
  [[nodiscard]] std::vector<std::pair<std::int64_t, std::int64_t>> sampled(std::int64_t stride) const;
  bool operator==(const SketchFrame&) const = default;
};

/// The leading dimensions that make up the rows of a tensor with two dimensions or more.
size_t row_dims_of(const Shape& shape);

/// What an element at `index` along its line is multiplied by.
struct SketchKey {
  double weight = 0;             ///< For the sum number `index % kSketchSums`.
  std::uint32_t multiplier = 0;  ///< For the digest.

  static SketchKey of(std::int64_t index);
};

struct LineSums {
  std::array<double, kSketchSums> sums{};     ///< Of the finite elements.
  std::uint32_t digest = 0;                   ///< Of the bits of all elements.
  std::array<std::uint32_t, 3> non_finite{};  ///< The counts of NaN, inf and -inf.

  LineSums& operator+=(const LineSums& other);
};

struct Sketch {
  DType dtype = DType::kF32;
  SketchFrame frame;
  ByAxis<std::vector<LineSums>> lines;  ///< The columns may be left out.
  std::vector<double> sample;           ///< The elements that SketchFrame::sampled lists.
  std::int64_t sample_stride = 0;       ///< 0 for no sample.
  bool has_digests = true;              ///< False for a sum of tensors, whose bits are not known.

  /// Adds `factor` times a tensor with the same frame.
  void add(const Sketch& other, double factor);
  /// The counts of NaN, inf and -inf.
  [[nodiscard]] std::array<std::int64_t, 3> non_finite() const;
  [[nodiscard]] bool is_zero() const;
};

/// Reads `tensor`, which must have a floating dtype and the elements of `frame`, once. Large inputs are spread over
/// threads; the result does not depend on their number. Thread-safe, and safe after a fork.
Sketch sketch_of(const TensorView& tensor, SketchFrame frame, std::int64_t sample_stride = 0);

}  // namespace rankwise::tensor
