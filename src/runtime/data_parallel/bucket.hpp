#pragma once

#include "runtime/data_parallel/gradient_bucket.hpp"

namespace rankwise::runtime {

/// Blocks of parameters that are gathered and reduced together, to save collectives.
struct Bucket {
  /// The passes compute in `compute`.
  Bucket(FlatShard layout, at::ScalarType compute, at::ScalarType reduce_dtype)
      : flat(std::move(layout)), parameters(flat, compute), gradients(flat, parameters, reduce_dtype) {}
  Bucket(const Bucket&) = delete;

  FlatShard flat;
  ParameterBucket parameters;
  GradientBucket gradients;
};

using Buckets = std::vector<std::shared_ptr<Bucket>>;

inline bool any_sharded(const Buckets& buckets) {
  return std::ranges::any_of(buckets, [](const auto& bucket) { return bucket->flat.is_sharded(); });
}

}  // namespace rankwise::runtime
