#include "check/align/line_tensors.hpp"

#include "check/trace/sketching.hpp"

namespace rankwise::check {
namespace {

using tensor::Axis;

template <typename Number>
tensor::Tensor owning(tensor::DType dtype, tensor::Shape shape, std::vector<Number> values) {
  const auto owner = std::make_shared<std::vector<Number>>(std::move(values));
  return {{dtype, std::move(shape), reinterpret_cast<const std::byte*>(owner->data())}, owner};
}

// The frame of a tensor's sketch, or of one that is made of it now.
std::optional<tensor::SketchFrame> frame_in(const RecordedTensor& source, size_t row_dims) {
  const TensorEvent& event = *source.event;
  if (event.shape.size() <= row_dims || !tensor::is_floating(event.dtype) ||
      (event.placement && event.placement->flat)) {
    return std::nullopt;
  }
  std::optional<tensor::SketchFrame> frame = frame_of(event.shape, event.placement);
  if (frame && frame->row_dims == row_dims) {
    return frame;
  }
  return source.has_whole() ? std::optional(tensor::SketchFrame::of(event.shape, row_dims)) : std::nullopt;
}

}  // namespace

std::optional<LineForm> LineForm::of(const RecordedTensor& first, const RecordedTensor& second, Axis axis) {
  LineForm form;
  if (first.has_whole() && second.has_whole()) {
    return form;
  }
  form.axis_ = axis;
  form.row_dims_ = tensor::row_dims_of(whole_shape(*(first.has_whole() ? second : first).event));
  const std::optional<tensor::SketchFrame> frame = frame_in(first, form.row_dims_);
  const std::optional<tensor::SketchFrame> other = frame_in(second, form.row_dims_);
  const auto has_lines = [&](const RecordedTensor& source) {
    return axis == Axis::kRows || source.has_whole() || !form.lines_of(source).empty();
  };
  const bool fits = frame && other && first.event->shape.size() == second.event->shape.size() &&
                    frame->indices[other_axis(axis)] == other->indices[other_axis(axis)] && has_lines(first) &&
                    has_lines(second);
  return fits ? std::optional(form) : std::nullopt;
}

std::optional<LineForm> LineForm::with_dim(const RecordedTensor& first, const RecordedTensor& second, size_t dim) {
  if (first.has_whole() && second.has_whole()) {
    return LineForm();
  }
  const bool is_row = dim < tensor::row_dims_of(whole_shape(*(first.has_whole() ? second : first).event));
  return of(first, second, is_row ? Axis::kRows : Axis::kColumns);
}

std::vector<tensor::LineSums> LineForm::lines_of(const RecordedTensor& source) const {
  const StoredValues values = source.values();
  const Axis axis = axis_.value_or(Axis::kRows);
  if (values.sketch && values.sketch->frame.row_dims == row_dims_ &&
      (!values.sketch->lines[axis].empty() || !values.whole)) {
    return values.sketch->lines[axis];
  }
  return tensor::sketch_of(source.open(), frame_in(source, row_dims_).value()).lines[axis];
}

tensor::Shape LineForm::shape_of(const RecordedTensor& source, std::int64_t width) const {
  tensor::Shape shape = source.event->shape;
  const auto split = shape.begin() + static_cast<std::ptrdiff_t>(row_dims_);
  shape.insert(axis_ == Axis::kRows ? shape.erase(split, shape.end()) : shape.erase(shape.begin(), split), width);
  return shape;
}

tensor::Tensor LineForm::sums(const RecordedTensor& source) const {
  if (is_whole()) {
    return source.open();
  }
  const std::vector<tensor::LineSums> lines = lines_of(source);
  // Stored sums may be rounded to float32, so all are.
  std::vector<float> values(lines.size() * tensor::kSketchSums);
  for (size_t line = 0; line < lines.size(); ++line) {
    for (size_t sum = 0; sum < tensor::kSketchSums; ++sum) {
      values[axis_ == Axis::kRows ? (line * tensor::kSketchSums) + sum : (sum * lines.size()) + line] =
          static_cast<float>(lines[line].sums[sum]);
    }
  }
  return owning(tensor::DType::kF32, shape_of(source, tensor::kSketchSums), std::move(values));
}

tensor::Tensor LineForm::digests(const RecordedTensor& source) const {
  if (is_whole()) {
    return source.open();
  }
  std::vector<std::uint32_t> values;
  std::ranges::transform(lines_of(source), std::back_inserter(values), &tensor::LineSums::digest);
  return owning(tensor::DType::kU32, shape_of(source, 1), std::move(values));
}

tensor::Tensor whole_or_row_sums(const RecordedTensor& source) {
  return LineForm::of(source, source, Axis::kRows).value_or(LineForm()).sums(source);
}

}  // namespace rankwise::check
