#pragma once

#include "check/align/slices.hpp"

// Finds the samples of a batch in a larger one, which may be padded to a greater length.
namespace rankwise::check {

struct Padding {
  /// For each padded dimension, its size in the smaller batch and in the larger.
  std::vector<std::pair<std::int64_t, std::int64_t>> sizes;
  bool is_left = false;

  /// Where the smaller batch's indices lie in a dimension of `whole`.
  [[nodiscard]] IndexMap indices(std::int64_t size, std::int64_t whole) const {
    return index_range(is_left ? whole - size : 0, size);
  }
  bool operator==(const Padding&) const = default;
};

struct SampleLocation {
  size_t dim = 0;
  IndexMap samples;
  Padding padding;
};

/// Nothing unless every sample of `part` is in `whole`, and all that `whole` adds to them has one value.
std::optional<SampleLocation> locate_samples(const tensor::TensorView& part, const tensor::TensorView& whole);

}  // namespace rankwise::check
