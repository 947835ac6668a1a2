#pragma once

#include "runtime/backend/partial_sum.hpp"
#include "runtime/mesh/context.hpp"

namespace rankwise::runtime {

/// The index within the step of this rank's microbatch `local_index`. Each replica has a run of microbatches, which its
/// ranks along "fsdp" take round-robin. So each backward pass brings a shard's owner consecutive leaves of the step's
/// tree, and no rank keeps a whole gradient from one pass to the next.
std::int64_t microbatch_at(std::int64_t local_index, const MeshContext& mesh);

/// Sums one bucket's gradients over a step's microbatches, into this rank's shard.
class GradientSum {
 public:
  GradientSum(const MeshContext& mesh, Sizes shard_sizes);

  /// Starts sending one microbatch's gradient to the shards' owners along "fsdp".
  void start_reduce_scatter(at::Tensor gradient);

  /// Adds the parts that have arrived to the sum, and frees the gradient.
  void wait_reduce_scatter();

  /// After the last microbatch, starts the sum along "dp". All ranks must start their buckets' sums in one order.
  void start_all_reduce();

  /// The sum, in float32 or wider.
  [[nodiscard]] at::Tensor wait();

 private:
  Group fsdp_;
  Sizes shard_sizes_;
  PartialSum sum_;
  PartialSum::Pending incoming_;
  bool incoming_is_summed_ = false;
  std::optional<PartialSum::Pending> total_;
};

}  // namespace rankwise::runtime
