#pragma once

#include <unordered_map>

#include "rankwise/mesh.hpp"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace rankwise::parallel {

class Gatherer;
struct Parameter;
struct Wrapper;

using Sizes = std::vector<std::int64_t>;
using Tensors = std::vector<at::Tensor>;

/// Of the messages along "pp" that carry tied weights and their gradients. Those between stages come after it.
inline constexpr int kTieTag = 0;

/// What everything that is made with one Mesh shares.
struct Context {
  static const std::shared_ptr<Context>& of(const Mesh& mesh) { return mesh.context_; }

  /// Throws c10::ValueError, with every degree.
  [[noreturn]] void refuse(std::string_view operation, std::string_view why) const;

  [[nodiscard]] bool is_first_rank() const;
  [[nodiscard]] bool splits_sequence() const { return options.sequence_parallel && tp->getSize() > 1; }
  /// The microbatches of a step that this rank works on.
  [[nodiscard]] std::int64_t turns() const { return options.microbatches / dp->getSize() / fsdp->getSize(); }
  [[nodiscard]] std::int64_t own_blocks() const { return options.blocks / tp->getSize(); }
  [[nodiscard]] std::int64_t first_block() const { return tp->getRank() * own_blocks(); }

  /// Over every dimension of the mesh, in place.
  void broadcast(const at::Tensor& tensor) const;
  void all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) const;

  /// Throws on every rank if `failure`, a message, is not empty on any.
  void share_failure(const std::string& failure) const;

  std::vector<Mesh::Dimension> dimensions;
  std::vector<Group> groups;  ///< One for each dimension.
  Group alone;                ///< Of this rank only.
  Group pp;
  Group dp;
  Group fsdp;
  Group tp;
  MeshOptions options;
  bool layout_decides_batch = false;
  std::vector<std::string> caveats;

  std::unordered_map<const torch::nn::Module*, std::weak_ptr<Wrapper>> wrappers;
  std::unordered_map<const c10::TensorImpl*, std::weak_ptr<Parameter>> parameters;
  std::unordered_map<const void*, std::weak_ptr<Parameter>> by_address;  ///< Where their values first lay.
  std::shared_ptr<Gatherer> gatherer;
  bool is_in_step = false;

  /// Each call that runs by blocks advances it, and seeds its blocks from it.
  std::uint64_t random_key = 0;
};

}  // namespace rankwise::parallel
