#include "check/trace/sketching.hpp"

#include <algorithm>
#include <array>
#include <numeric>

namespace rankwise::check {
namespace {

using tensor::Axis;

// A line takes 20 or 36 bytes, so shorter ones save little.
constexpr std::int64_t kLeastLineLength = 32;
/// A frame takes memory for each line, so the shapes in a damaged trace must not be believed.
constexpr std::int64_t kMostLines = std::int64_t{1} << 27;
/// Enough to tell whether values have been rounded to 16 bits.
constexpr std::int64_t kSampledElements = 64;

// The indices in the flattened whole of the elements that dimensions `begin` to `end` hold.
std::vector<std::int64_t> held_indices(const tensor::Shape& shape, const Placement& placement, size_t begin,
                                       size_t end) {
  std::vector<std::int64_t> indices{0};
  for (size_t dim = begin; dim < end; ++dim) {
    const std::vector<Range> all{{0, shape[dim]}};
    std::vector<std::int64_t> longer;
    for (const std::int64_t outer : indices) {
      for (const Range& range : shape[dim] == placement.whole[dim] ? all : placement.held[dim]) {
        for (std::int64_t i = range.start; i < range.start + range.count; ++i) {
          longer.push_back((outer * placement.whole[dim]) + i);
        }
      }
    }
    indices = std::move(longer);
  }
  return indices;
}

bool is_any_of(Role role, std::initializer_list<Role> roles) { return std::ranges::count(roles, role) > 0; }

}  // namespace

std::optional<tensor::SketchFrame> frame_of(const tensor::Shape& shape, const std::optional<Placement>& placement) {
  const tensor::Shape& whole = placement ? placement->whole : shape;
  if (whole.size() < 2 || tensor::numel_of(shape) == 0 ||
      (placement && placement->flat && placement->held[0].size() > 1)) {
    return std::nullopt;
  }
  const size_t row_dims = tensor::row_dims_of(whole);
  const std::int64_t columns = tensor::numel_of({whole.begin() + static_cast<std::ptrdiff_t>(row_dims), whole.end()});
  if (columns > kMostLines || tensor::numel_of(whole) / columns > kMostLines) {
    return std::nullopt;
  }
  if (!placement) {
    return tensor::SketchFrame::of(shape, row_dims);
  }
  tensor::SketchFrame frame{.row_dims = row_dims, .whole_columns = columns, .elements = tensor::numel_of(shape)};
  if (!placement->flat) {
    frame.indices = {held_indices(shape, *placement, 0, row_dims),
                     held_indices(shape, *placement, row_dims, shape.size())};
    return frame;
  }
  const std::int64_t start = placement->held[0][0].start;
  frame.first_column = start % frame.whole_columns;
  frame.indices.rows.resize((frame.first_column + frame.elements + frame.whole_columns - 1) / frame.whole_columns);
  frame.indices.columns.resize(frame.whole_columns);
  std::iota(frame.indices.rows.begin(), frame.indices.rows.end(), start / frame.whole_columns);
  std::iota(frame.indices.columns.begin(), frame.indices.columns.end(), 0);
  return frame;
}

std::int64_t sample_stride_of(Role role, std::int64_t elements) {
  return role == Role::kGradient ? own_gradient_stride(elements) : (elements / kSampledElements) | 1;
}

std::uintmax_t SketchPlan::bytes() const {
  const std::int64_t lines = frame.lines(Axis::kRows) + (has_columns ? frame.lines(Axis::kColumns) : 0);
  return lines * ((tensor::kSketchSums * (is_float64 ? sizeof(double) : sizeof(float))) + sizeof(std::uint32_t));
}

std::optional<SketchPlan> SketchPolicy::plan(Role role, const tensor::Shape& shape,
                                             const std::optional<Placement>& placement) const {
  // Data stays whole, because the reference may have to be given it.
  const bool is_activation =
      is_any_of(role, {Role::kOutput, Role::kOutputGradient, Role::kRecomputed, Role::kReplicated});
  const bool is_weight = is_any_of(role, {Role::kInitial, Role::kUpdated, Role::kRestarted, Role::kKept, Role::kSaved});
  const bool is_other = is_any_of(role, {Role::kGradient, Role::kOptimizerState, Role::kBuffer});
  const std::int64_t elements = tensor::numel_of(placement ? placement->whole : shape);
  if (!(is_activation || is_weight || is_other) || elements < (sketches_all ? 2 : least_elements)) {
    return std::nullopt;
  }
  std::optional<tensor::SketchFrame> frame = frame_of(shape, placement);
  if (!frame || (frame->whole_columns < kLeastLineLength && !sketches_all)) {
    return std::nullopt;
  }
  // Columns serve to align a tensor that is split along them. A rank's columns of other rows than the reference's, or
  // of a declared share of its rows, would add nothing to the rows.
  const bool has_whole_rows = frame->lines(Axis::kColumns) == frame->whole_columns;
  const bool is_cut_in_rows = has_whole_rows && frame->elements < elements;
  const bool are_short = frame->lines(Axis::kRows) < kLeastLineLength && !sketches_all;
  const bool needs_no_columns = is_activation && (role != Role::kOutput || has_own_samples);
  // A weight's limit is two rounding units, which leaves no room for rounding its sums.
  return SketchPlan{.frame = *std::move(frame),
                    .sample_stride = sample_stride_of(role, elements),
                    .has_columns = !is_cut_in_rows && !are_short && !needs_no_columns,
                    .is_float64 = is_weight};
}

}  // namespace rankwise::check
