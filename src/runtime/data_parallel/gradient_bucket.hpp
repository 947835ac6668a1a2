#pragma once

#include "runtime/data_parallel/gradient_sum.hpp"
#include "runtime/data_parallel/parameter_bucket.hpp"

namespace rankwise::runtime {

/// For each block that several layers of a pipeline use: its gradient from each of this rank's layers.
using TiedGradients = std::map<const Block*, std::map<int, at::Tensor>>;

/// Data parallelism: reduces the gradients of a FlatShard's blocks as one tensor. In each backward pass the gradients
/// are marked ready and then reduced. The step's sum is waited for once, after the last pass.
class GradientBucket {
 public:
  /// Gradients are sent in `reduce_dtype`.
  GradientBucket(const FlatShard& flat, const ParameterBucket& parameters, at::ScalarType reduce_dtype)
      : flat_(flat), parameters_(parameters), reduce_dtype_(reduce_dtype), slots_(flat.members().size()) {}

  /// Starts one sum for each of this rank's `layers` that use the bucket. A model that is no pipeline is layer 0.
  void begin_step(const std::vector<int>& layers);

  /// `on_ready` is called when every trained block has its gradient of this pass.
  void begin_backward(int layer, std::function<void()> on_ready);

  /// Takes the gradient that autograd has just accumulated for member `index`.
  void mark_ready(size_t index);
  [[nodiscard]] bool is_ready() const { return missing_ == 0; }

  /// Starts to reduce this pass's gradients, with zeros for missing ones. Returns the sum that takes them, or null if
  /// there is none or they are already being reduced.
  GradientSum* reduce();

  /// Null unless a step is under way and some block is trained.
  [[nodiscard]] GradientSum* sum_of(int layer);

  /// Appends 1 for each block that got a gradient on this rank, and 0 for the others.
  void append_used_flags(std::vector<double>& flags) const;

  /// Waits for the sums, and gives each block that any rank has used its shard of them: as its `grad`, or in `tied`.
  /// Removes this bucket's flags from the front of `used`, which holds their sums over all ranks.
  void wait(std::span<const double>& used, double loss_scale, TiedGradients& tied);

  /// Restores the state between steps, also after an exception.
  void reset();

 private:
  struct Slot {
    at::Tensor gradient;
    bool used = false;
  };

  at::Tensor pack_gradients();

  const FlatShard& flat_;
  const ParameterBucket& parameters_;
  at::ScalarType reduce_dtype_;
  std::vector<Slot> slots_;
  std::map<int, GradientSum> sums_;
  int layer_ = 0;
  std::function<void()> on_ready_;
  std::int64_t missing_ = 0;
  bool is_reduced_ = true;
};

}  // namespace rankwise::runtime
