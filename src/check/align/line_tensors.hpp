#pragma once

#include "check/align/tensor_pair.hpp"

// Alignment looks at values, and a sketched tensor has few. The sums or digests of its rows stand in for it, in a
// tensor with its leading dimensions and one more. Those of its columns have one dimension and then its trailing ones.
namespace rankwise::check {

/// The lines by which some tensors can be held against each other.
class LineForm {
 public:
  /// The form of tensors that are all stored whole, in which each stands for itself.
  LineForm() = default;
  /// Nothing unless the lines along `axis` have the same keys in both, and both have them.
  static std::optional<LineForm> of(const RecordedTensor& first, const RecordedTensor& second, tensor::Axis axis);
  /// The form that has dimension `dim` of both.
  static std::optional<LineForm> with_dim(const RecordedTensor& first, const RecordedTensor& second, size_t dim);

  [[nodiscard]] bool is_whole() const { return !axis_; }
  [[nodiscard]] bool has_dim(size_t dim) const { return !axis_ || (dim < row_dims_) == (axis_ == tensor::Axis::kRows); }
  /// Where a dimension that the form has lies in it.
  [[nodiscard]] size_t place_of(size_t dim) const {
    return axis_ == tensor::Axis::kColumns ? dim - row_dims_ + 1 : dim;
  }

  /// Near values give near sums.
  [[nodiscard]] tensor::Tensor sums(const RecordedTensor& source) const;
  /// Equal bits give equal digests.
  [[nodiscard]] tensor::Tensor digests(const RecordedTensor& source) const;

  auto operator<=>(const LineForm&) const = default;

 private:
  [[nodiscard]] std::vector<tensor::LineSums> lines_of(const RecordedTensor& source) const;
  [[nodiscard]] tensor::Shape shape_of(const RecordedTensor& source, std::int64_t width) const;

  std::optional<tensor::Axis> axis_;
  size_t row_dims_ = 0;
};

/// The tensor if it is stored whole, and else the sums of its rows. The first dimension is the tensor's in both.
tensor::Tensor whole_or_row_sums(const RecordedTensor& source);

}  // namespace rankwise::check
