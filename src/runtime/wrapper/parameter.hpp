#pragma once

#include <map>
#include <optional>

#include "runtime/trainer/context.hpp"

namespace rankwise::parallel {

class Bucket;

/// Shards begin and end on multiples of this many elements. So an element's place in a vector register, and the group
/// whose squares are summed for the norm, are the same at every layout.
inline constexpr std::int64_t kGranule = 256;

inline std::int64_t granules_of(std::int64_t elements) { return (elements + kGranule - 1) / kGranule; }

/// How tensor parallelism divides a parameter: dimension `dim` is `parts` equal runs, each of which is cut into blocks.
struct Cut {
  std::int64_t dim = 0;
  std::int64_t parts = 1;

  bool operator==(const Cut&) const = default;
};

/// One block of a parameter, or all of one that is not cut.
struct Piece {
  /// The leaf that the module and the optimizer hold. Outside its unit's calls it has only this rank's shard.
  at::Tensor tensor;
  std::int64_t block = 0;
  Sizes shape{};
  std::int64_t begin = 0;  ///< Where the shard lies in the flattened piece.
  Sizes shards{};          ///< The elements on each rank along "fsdp". Empty unless it is sharded.
  std::weak_ptr<Bucket> bucket{};
  /// At the end of a step, the gradient from each of this rank's layers, if several layers of a pipeline use it.
  std::map<int, at::Tensor> tied_gradients{};
};

/// A parameter of the unwrapped model, and the pieces of it that this rank has.
struct Parameter {
  /// One tensor for each piece, shaped like its shard: its values, its gradient or some state of the optimizer.
  using Locals = Tensors;

  /// The one that `tensor` is a piece or the original of. Otherwise a new one, which the mesh knows while it lives.
  static std::shared_ptr<Parameter> of(const at::Tensor& tensor, Context& mesh);

  /// Replaces the one piece with this rank's blocks, and frees the original.
  static void split(const std::shared_ptr<Parameter>& parameter, Cut cut, Context& mesh);

  /// A layer's `weight` member stays the emptied original. Passes its freezing on to the blocks, and throws if it was
  /// written to.
  void follow_original();

  /// Notes that the pieces hold initial values. Writing to a block, a shard or a stage before the first step would
  /// initialise the model otherwise at each layout.
  void seal();

  /// The length of each block along the cut, within one part.
  [[nodiscard]] Sizes widths() const;
  [[nodiscard]] std::int64_t start_of(const Piece& piece) const;
  [[nodiscard]] at::Tensor block_of(const at::Tensor& whole, std::int64_t block) const;

  [[nodiscard]] Locals values() const;
  [[nodiscard]] Locals gradients() const;  ///< Empty if it has none.

  /// A new whole tensor. All ranks along "fsdp" and "tp" must call it.
  [[nodiscard]] at::Tensor gather(const Locals& locals, const Context& mesh) const;

  /// What `piece` holds of `whole`, perhaps as a view.
  [[nodiscard]] at::Tensor select(const at::Tensor& whole, const Piece& piece) const;

  /// The rank along "pp" that speaks for it.
  [[nodiscard]] int owner() const { return layers.empty() ? 0 : layers.begin()->second; }

  /// Whether this rank has its values. Otherwise its pieces are empty or stale.
  [[nodiscard]] bool is_on(const Context& mesh) const;

  at::Tensor original;
  Sizes shape;
  std::optional<Cut> cut{};
  std::int64_t blocks = 1;
  std::vector<Piece> pieces{};
  bool is_blockwise = false;    ///< A wrapper for tensor or sequence parallelism answers for its gradient.
  std::map<int, int> layers{};  ///< The layers of a pipeline that use it, each with its rank along "pp".
  std::int64_t original_version = 0;
  bool original_is_trained = true;
  std::optional<std::int64_t> sealed_version{};
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> first_storage{};
};

struct NamedParameter {
  std::string name;
  std::vector<std::string> aliases;
  std::shared_ptr<Parameter> parameter;
};

/// Each parameter once, in the module's order.
std::vector<NamedParameter> parameters_of(const torch::nn::Module& module, Context& mesh);

/// After `head->weight = embedding->weight`, LibTorch still lists the head's old weight.
void register_assigned_weight(torch::nn::Module& module);

/// Lists the parameter's pieces in the module, as "NAME#BLOCK", in place of NAME.
void register_pieces(torch::nn::Module& module, const std::string& name, const Parameter& parameter);

}  // namespace rankwise::parallel
