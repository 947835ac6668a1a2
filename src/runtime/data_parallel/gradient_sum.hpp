#pragma once

#include "runtime/backend/partial_sum.hpp"
#include "runtime/trainer/context.hpp"

namespace rankwise::parallel {

/// The number within the step of this rank's microbatch at `turn`. Each replica has a run of them, which its ranks
/// along "fsdp" take in rotation. So every turn brings a shard's owner consecutive leaves of the step's one tree, and
/// no rank keeps a whole gradient from one turn to the next.
std::int64_t microbatch_at(std::int64_t turn, const Context& mesh);

/// Sums one bucket's gradients over a step's microbatches, into this rank's shard.
class Reduction {
 public:
  Reduction(const Context& mesh, Sizes shares);

  /// Starts sending the gradient of this turn's microbatch to the shards' owners.
  void submit(at::Tensor gradient);

  /// Waits for that, and frees the gradient.
  void settle();

  /// After the last turn, starts the sum over replicas. All ranks must start their buckets' in one order.
  void combine_replicas();

  /// The sum, in float32 or wider.
  [[nodiscard]] at::Tensor finish();

 private:
  Group shards_;
  Sizes shares_;
  comm::PartialSum sum_;
  comm::PartialSum::Pending incoming_;
  bool incoming_is_summed_ = false;
  std::optional<comm::PartialSum::Pending> total_;
};

}  // namespace rankwise::parallel
