#pragma once

#include <torch/csrc/autograd/function.h>

#include "runtime/trainer/parameter.hpp"
#include "runtime/trainer/reduction.hpp"

namespace rankwise::parallel {

/// Pieces that travel together, as one flat tensor that the ranks along "fsdp" share in whole granules.
class Bucket : public std::enable_shared_from_this<Bucket> {
 public:
  struct Member {
    std::string name;
    std::shared_ptr<Parameter> parameter;
    Piece* piece = nullptr;
  };

  /// Shards the pieces, which must have one dtype. They are computed with in `compute`, and gradients travel in
  /// `travel`.
  static std::shared_ptr<Bucket> make(const std::vector<Member>& members, at::ScalarType compute, at::ScalarType travel,
                                      std::shared_ptr<Context> mesh);

  // The pieces are whole from the first `hold` to the last `release`. A `prefetch` starts that work ahead of time.
  void prefetch();
  void hold();
  void release();
  void drop_unless_held();

  /// Whether its pieces have no memory between calls.
  [[nodiscard]] bool is_sharded() const { return mesh_->fsdp->getSize() > 1; }
  [[nodiscard]] bool is_held() const { return holds_ > 0; }

  /// Whether `tensor` lies in memory that the last `release` frees.
  [[nodiscard]] bool backs(const at::Tensor& tensor) const {
    return whole_.defined() && tensor.has_storage() && tensor.is_alias_of(whole_);
  }

  // In a pipeline, a rank has the memory only of its own layers' buckets.
  void vacate();
  [[nodiscard]] bool is_vacant() const { return is_vacant_; }
  /// Gives the rank `to` along "pp" the values that `from` has. Any other rank does nothing.
  void copy_across_stages(int from, int to);

  /// `layers` are those of this rank that use it; each has a sum of its own. A model that is no pipeline is layer 0.
  void begin_step(const std::vector<int>& layers);

  /// `on_complete` is called when the gradients of this backward pass have all arrived.
  void begin_backward(int layer, std::function<void()> on_complete);
  [[nodiscard]] bool is_complete() const { return missing_ == 0; }

  /// Sends this pass's gradients on their way, with zeros for any that are missing. Returns the sum that takes them, or
  /// null if there is none or they have been sent.
  Reduction* submit();

  /// Null unless a step is under way and some piece is trained.
  [[nodiscard]] Reduction* reduction(int layer);

  /// For each piece, 1 if it got a gradient on this rank.
  void report_use(std::vector<double>& flags) const;

  /// Gives the pieces that were used on any rank their shards of the sum, or of each layer's sum if they are tied.
  /// Consumes its own part of `flags`.
  void end_step(std::span<const double>& flags, double loss_scale);

  /// Leaves the bucket as between steps, also after an exception.
  void reset();

 private:
  using WeakNode = decltype(torch::autograd::AutogradMeta::grad_accumulator_);

  struct Slot : Member {
    std::int64_t offset = 0;
    at::Tensor shard{};
    Sizes shard_shape{};
    at::Tensor gradient{};
    bool used = false;
    /// A change of dtype makes autograd forget it, and a second one would add the gradients in another order.
    WeakNode accumulator{decltype(std::declval<WeakNode>().lock())()};
  };
  class Hook;

  void shard();
  void occupy();
  [[nodiscard]] Tensors memory() const;
  void take_gradient(Slot& slot);
  at::Tensor pack_gradients();
  [[nodiscard]] std::int64_t place_in_shard(const Slot& slot) const;

  std::shared_ptr<Context> mesh_;
  std::vector<Slot> slots_;
  std::int64_t size_ = 0;
  Sizes shares_;
  std::int64_t own_begin_ = 0;
  at::ScalarType travel_ = at::kFloat;
  at::Tensor shard_;
  /// What the passes compute with, if that is not the optimizer's own tensor. Autograd keeps views of it from the
  /// forward pass to the backward, so the tensor stays while its storage is freed and filled again.
  at::Tensor whole_;
  c10::intrusive_ptr<c10d::Work> gathering_;
  int holds_ = 0;
  bool is_vacant_ = false;

  std::map<int, Reduction> reductions_;
  int layer_ = 0;
  std::function<void()> on_complete_;
  std::int64_t missing_ = 0;
  bool submitted_ = true;
};

/// Each once, in the order in which a backward pass tends to complete them. Every piece must have one.
std::vector<std::shared_ptr<Bucket>> buckets_of(const std::vector<NamedParameter>& parameters);

}  // namespace rankwise::parallel
