#pragma once

#include <optional>
#include <span>

#include "tensor/compare/distance.hpp"
#include "tensor/sketch/sketch.hpp"

// Estimates the Distance between tensors from their sketches. All its sums are those of one random projection of both
// tensors, so they fit each other as exact ones do. The counts and `same_bits` are exact.
namespace rankwise::tensor {

/// What a shard adds to the lines of the expected tensor's sketch.
struct SketchPart {
  struct Line {
    std::int64_t number = 0;  ///< Among the expected tensor's.
    std::int64_t elements = 0;
    LineSums sums;
  };
  /// Only those whose elements have the same keys in both sketches.
  ByAxis<std::vector<Line>> lines;
  std::int64_t elements = 0;
  bool has_digests = true;
  DType dtype = DType::kF32;
};

/// `spans` are as for `distance`.
SketchPart part_of(const Sketch& actual, const Sketch& expected, std::span<const Span> spans);
SketchPart part_of(const TensorView& actual, const Sketch& expected, std::span<const Span> spans);

/// Nothing unless the part consists of whole rows or of whole columns of `expected`.
std::optional<Distance> distance(const SketchPart& part, const Sketch& expected);
/// Nothing unless `spans` cover whole rows or whole columns of `actual`.
std::optional<Distance> distance(const Sketch& actual, const TensorView& expected, std::span<const Span> spans);

/// The distances of disjoint parts that make up whole lines only together, as those of a mesh with two dimensions do.
/// Their sum is as good as any estimate, but a line's error is divided among its parts by their errors in other lines.
std::optional<std::vector<Distance>> shared_distances(std::span<const SketchPart* const> parts, const Sketch& expected);

/// The squared error in each line. It is negative where the disjoint `parts` do not make up the line.
ByAxis<std::vector<double>> line_errors(std::span<const SketchPart* const> parts, const Sketch& expected);

}  // namespace rankwise::tensor
