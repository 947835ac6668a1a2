#pragma once

#include <c10/core/InferenceMode.h>

#include "runtime/wrapper/parameter.hpp"

namespace rankwise::runtime {

/// For work on parameters in the middle of a call, which may run under any autograd mode.
struct NoGradScope {
  c10::InferenceMode inference{false};
  at::NoGradGuard no_grad;
};

/// Lays out blocks of parameters in one flat range, and owns this rank's shard of it along "fsdp". Blocks and shards
/// begin at multiples of kShardAlignment. With one rank along "fsdp", every block keeps its own memory.
class FlatShard {
 public:
  struct Member {
    std::string name;
    std::shared_ptr<Parameter> parameter;
    Block* block = nullptr;
    std::int64_t offset = 0;  ///< In the flat range.
    at::Tensor shard{};       ///< The block's elements on this rank.
    Sizes shard_shape{};
  };

  /// Replaces the data of each block with its shard. The blocks must have one dtype.
  FlatShard(std::vector<Member> members, std::shared_ptr<MeshContext> mesh);

  [[nodiscard]] const MeshContext& mesh() const { return *mesh_; }
  [[nodiscard]] const std::vector<Member>& members() const { return members_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] const Sizes& shard_sizes() const { return shard_sizes_; }
  [[nodiscard]] bool is_sharded() const { return mesh_->fsdp->getSize() > 1; }

  /// The member's part of `local`, a flat tensor that is laid out like this rank's shard.
  [[nodiscard]] at::Tensor view_of(const Member& member, const at::Tensor& local) const;

  /// The tensors that hold this rank's values: the flat shard, or each block if nothing is sharded.
  [[nodiscard]] Tensors storage() const;

  void free();
  void allocate();  ///< Leaves the values uninitialised.
  [[nodiscard]] bool is_freed() const { return is_freed_; }

 private:
  void shard(Member& member, const Sizes& bounds);

  std::shared_ptr<MeshContext> mesh_;
  std::vector<Member> members_;
  std::int64_t size_ = 0;
  Sizes shard_sizes_;
  std::int64_t shard_begin_ = 0;
  at::Tensor shard_;
  bool is_freed_ = false;
};

}  // namespace rankwise::runtime
