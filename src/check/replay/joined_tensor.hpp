#pragma once

#include "check/align/padding.hpp"

// Builds one tensor of the reference from the ranks' parts of it.
namespace rankwise::check {

struct JoinedPart {
  tensor::Tensor values;
  IndexMap indices;  ///< Where each of its slices goes along the joined dimension.
};

/// The dimensions of `whole` that `parts` fill when laid end to end. In the others they may be shorter, as if padded.
/// Those that need no padding come first.
std::vector<size_t> joining_dims(const tensor::Shape& whole, const std::vector<tensor::Tensor>& parts);

std::vector<JoinedPart> end_to_end(const std::vector<tensor::Tensor>& parts, size_t dim);

/// A copy of `base`, or zeros if it has no data, with `parts` written over it. They must fit, and have its dtype.
tensor::Tensor paste(const tensor::TensorView& base, const std::vector<JoinedPart>& parts, size_t dim, bool is_left);

struct Overlay {
  tensor::Tensor values;
  std::int64_t changed = 0;  ///< The elements that differ from the base's.
};

/// `base` with `parts` written over it end to end, along the dimension that changes the fewest elements. Parts that
/// are shorter in another dimension are padded on the left if `is_left`. Nothing if they fit in no way.
std::optional<Overlay> overlay(const tensor::TensorView& base, const std::vector<tensor::Tensor>& parts, bool is_left);

}  // namespace rankwise::check
