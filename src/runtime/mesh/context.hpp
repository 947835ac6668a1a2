#pragma once

#include <fmt/format.h>

#include <unordered_map>

#include "rankwise/mesh.hpp"
#include "runtime/backend/blocking_collectives.hpp"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace rankwise::runtime {

class ShardScheduler;
struct Parameter;
struct TrainingPass;
struct Wrapper;

/// The tag of tied weights and their gradients along "pp". Messages between stages use higher tags.
inline constexpr int kTiedWeightTag = 0;

/// The state that all copies of a Mesh, and all wrappers made with it, share.
struct MeshContext {
  static const std::shared_ptr<MeshContext>& of(const Mesh& mesh) { return mesh.context_; }

  /// Throws c10::ValueError, with the size of every dimension in the message.
  [[noreturn]] void refuse(std::string_view operation, std::string_view why) const;

  template <typename... Args>
  void refuse_if(bool fails, std::string_view operation, fmt::format_string<Args...> why, Args&&... args) const {
    if (fails) {
      refuse(operation, fmt::format(why, std::forward<Args>(args)...));
    }
  }

  [[nodiscard]] bool is_first_rank() const;
  [[nodiscard]] bool is_training() const { return training_pass != nullptr; }
  [[nodiscard]] bool splits_sequence() const { return options.sequence_parallel && tp->getSize() > 1; }
  [[nodiscard]] std::int64_t local_microbatches() const {
    return options.microbatches / dp->getSize() / fsdp->getSize();
  }
  [[nodiscard]] std::int64_t own_blocks() const { return options.blocks / tp->getSize(); }
  [[nodiscard]] std::int64_t first_block() const { return tp->getRank() * own_blocks(); }

  /// Run in place over every dimension of the mesh.
  void broadcast(const at::Tensor& tensor) const;
  void all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) const;

  /// Throws on every rank if `failure`, a message, is not empty on any.
  void share_failure(const std::string& failure) const;

  std::vector<Mesh::Dimension> dimensions;
  std::vector<Group> groups;  ///< One for each dimension.
  Group self_group;           ///< A group of this rank only.
  Group pp;
  Group dp;
  Group fsdp;
  Group tp;
  MeshOptions options;
  bool layout_decides_batch = false;
  std::vector<std::string> caveats;

  std::unordered_map<const torch::nn::Module*, std::weak_ptr<Wrapper>> wrappers;
  std::unordered_map<const c10::TensorImpl*, std::weak_ptr<Parameter>> parameters;
  std::unordered_map<const void*, std::weak_ptr<Parameter>> by_address;  ///< By the address of their initial data.
  std::shared_ptr<ShardScheduler> shard_scheduler;
  TrainingPass* training_pass = nullptr;  ///< The forward or backward pass that a Trainer is running.
  bool is_in_step = false;

  /// Each call that runs by blocks advances this key, and seeds its blocks from it.
  std::uint64_t random_key = 0;
};

}  // namespace rankwise::runtime
