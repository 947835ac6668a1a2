#pragma once

#include <map>
#include <optional>

#include "runtime/mesh/context.hpp"

// How a model's parameters are divided into blocks and shards.
namespace rankwise::runtime {

struct Bucket;

/// Shards begin and end on multiples of this many elements. So an element's place in a vector register, and the chunk
/// whose squares are summed for the norm, are the same at every layout.
inline constexpr std::int64_t kShardAlignment = 256;

inline std::int64_t aligned_chunks(std::int64_t elements) { return (elements + kShardAlignment - 1) / kShardAlignment; }

/// How tensor parallelism divides a parameter: dimension `dim` is `parts` equal runs, each of which is cut into blocks.
struct Cut {
  std::int64_t dim = 0;
  std::int64_t parts = 1;

  bool operator==(const Cut&) const = default;
};

/// One block of a parameter, or all of one that is not cut.
struct Block {
  /// The leaf that the module and the optimizer hold. Outside its unit's calls it has only this rank's shard.
  at::Tensor tensor;
  std::int64_t index = 0;
  Sizes shape{};
  std::int64_t begin = 0;  ///< Where this rank's shard begins in the flattened block.
  Sizes shards{};          ///< The number of elements on each rank along "fsdp". Empty unless sharded.
  std::weak_ptr<Bucket> bucket{};
};

/// A parameter of the unwrapped model, and the blocks of it that this rank has.
struct Parameter {
  /// One tensor for each block, shaped like its shard: its values, its gradient or some state of the optimizer.
  using Locals = Tensors;

  /// The Parameter that has `tensor` as a block or as its original. Otherwise a new one, registered with the mesh.
  static std::shared_ptr<Parameter> of(const at::Tensor& tensor, MeshContext& mesh);

  /// Replaces the one uncut block with this rank's blocks, and frees the original.
  static void split(const std::shared_ptr<Parameter>& parameter, Cut cut, MeshContext& mesh);

  /// A layer's `weight` member stays the emptied original. Copies its `requires_grad` to the blocks, and throws if it
  /// was written to.
  void sync_with_original();

  /// Lets the Trainer detect a write before the first step. Writing to a block, a shard or a stage would initialise the
  /// model differently at each layout.
  void record_initial_version();

  /// The length of each block along the cut, within one part.
  [[nodiscard]] Sizes widths() const;
  [[nodiscard]] std::int64_t start_of(const Block& block) const;
  [[nodiscard]] at::Tensor block_of(const at::Tensor& whole, std::int64_t block) const;

  [[nodiscard]] Locals values() const;
  [[nodiscard]] Locals gradients() const;  ///< Empty if there is no gradient.

  /// A new whole tensor. All ranks along "fsdp" and "tp" must call it.
  [[nodiscard]] at::Tensor gather(const Locals& locals, const MeshContext& mesh) const;

  /// The part of `whole` that `block` holds on this rank, perhaps as a view.
  [[nodiscard]] at::Tensor select(const at::Tensor& whole, const Block& block) const;

  /// The rank along "pp" whose copy counts, in a norm or a checkpoint.
  [[nodiscard]] int owner() const { return layers.empty() ? 0 : layers.begin()->second; }

  /// Whether this rank has the values. Otherwise its blocks are empty or stale.
  [[nodiscard]] bool is_on(const MeshContext& mesh) const;

  at::Tensor original;
  Sizes shape;
  std::optional<Cut> cut{};
  std::int64_t block_count = 1;
  std::vector<Block> blocks{};
  bool is_blockwise = false;    ///< Tensor or sequence parallelism sums its gradient over the blocks.
  std::map<int, int> layers{};  ///< The layers of a pipeline that use it, each with its rank along "pp".
  std::int64_t original_version = 0;
  bool original_is_trained = true;
  std::optional<std::int64_t> initial_version{};
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> first_storage{};
};

struct NamedParameter {
  std::string name;
  std::vector<std::string> aliases;
  std::shared_ptr<Parameter> parameter;
};

/// Each parameter once, in the module's order.
std::vector<NamedParameter> parameters_of(const torch::nn::Module& module, MeshContext& mesh);

/// Lists a layer's current `weight`. After `head->weight = embedding->weight`, LibTorch still lists the old one.
void register_assigned_weight(torch::nn::Module& module);

/// Lists the parameter's blocks in the module, as "NAME#BLOCK", in place of NAME.
void register_blocks(torch::nn::Module& module, const std::string& name, const Parameter& parameter);

/// The elements of a parameter that one rank holds, in the order of the flattened whole tensor.
struct LocalParameter {
  /// `locals` has one tensor for each block. Does not communicate.
  LocalParameter(const Parameter& parameter, const Parameter::Locals& locals);

  at::Tensor data;                                          ///< Flat, unless `is_whole`.
  std::vector<std::pair<std::int64_t, std::int64_t>> runs;  ///< The start and length of each run in the whole tensor.
  bool is_whole = false;
};

}  // namespace rankwise::runtime
