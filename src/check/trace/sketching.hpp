#pragma once

#include <optional>

#include "check/trace/events.hpp"
#include "tensor/sketch/sketch.hpp"

// Which tensors a trace holds as sketches, and in what form.
namespace rankwise::check {

/// The frame of a tensor's sketch. Nothing for a vector, or for a part of a flattened tensor that has gaps.
std::optional<tensor::SketchFrame> frame_of(const tensor::Shape& shape, const std::optional<Placement>& placement);

/// The Sketch::sample_stride of a tensor of `role` whose whole has that many `elements`.
std::int64_t sample_stride_of(Role role, std::int64_t elements);

struct SketchPlan {
  tensor::SketchFrame frame;
  std::int64_t sample_stride = 0;
  bool has_columns = true;
  bool is_float64 = false;  ///< The sums are stored as they are, and not rounded to float32.

  /// About the size of the file.
  [[nodiscard]] std::uintmax_t bytes() const;
};

struct SketchPolicy {
  std::int64_t least_elements = 0;  ///< A smaller tensor stays whole.
  bool sketches_all = false;        ///< Even those whose sketch is no smaller.
  bool has_own_samples = false;     ///< The rank's rows of an output have no known place in the whole batch.

  /// Nothing if the tensor, which has a floating dtype, stays whole.
  [[nodiscard]] std::optional<SketchPlan> plan(Role role, const tensor::Shape& shape,
                                               const std::optional<Placement>& placement) const;
};

}  // namespace rankwise::check
