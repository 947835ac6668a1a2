#pragma once

#include <functional>

#include "runtime/mesh/context.hpp"

// Differentiable conversions between whole tensors and blocks. The ranks of `group` hold equal runs of the blocks, and
// every sum over blocks, forward or backward, is the one tree. A block's inputs are always contiguous and aligned,
// since a kernel may round otherwise for other strides or addresses.
namespace rankwise::runtime {

/// The result of a custom operation's forward pass. Autograd records neither of its passes.
struct ForwardResult {
  Tensors outputs;
  /// Maps the outputs' gradients and `saved` to the inputs' gradients. Must not capture an input or an output.
  std::function<Tensors(const Tensors& gradients, const Tensors& saved)> backward;
  Tensors saved{};
};

/// Makes one node of autograd's graph from two functions. `inputs` must all be defined.
Tensors differentiable(const Tensors& inputs, const std::function<ForwardResult()>& forward);

inline constexpr std::int64_t kSequenceDim = -2;

/// Whether every rank has the whole tensor outside the blocks, or only its part of the sequence.
enum class Sequence : std::uint8_t { kWhole, kSplit };

inline Sequence sequence_of(const MeshContext& mesh) {
  return mesh.splits_sequence() ? Sequence::kSplit : Sequence::kWhole;
}

/// The whole tensor for each of this rank's `count` blocks. Its gradient is the sum of all blocks'.
Tensors share_with_blocks(const at::Tensor& tensor, std::int64_t count, const Group& group,
                          Sequence sequence = Sequence::kWhole);

/// The sum of all blocks, and then of `bias` if it is defined.
at::Tensor sum_blocks(const Tensors& blocks, const at::Tensor& bias, const Group& group, Sequence sequence);

/// This rank's blocks of `whole`. `widths` has one entry for each block of all ranks.
Tensors cut_blocks(const at::Tensor& whole, std::int64_t dim, const Sizes& widths, const Group& group);

/// The inverse of `cut_blocks`.
at::Tensor join_blocks(const Tensors& blocks, std::int64_t dim, const Sizes& widths, const Group& group);

// These two do nothing unless the mesh splits the sequence.
at::Tensor split_sequence(const at::Tensor& whole, const MeshContext& mesh);
at::Tensor gather_sequence(const at::Tensor& part, const MeshContext& mesh);

/// Throws if the mesh may split the sequence, and the tensor has no dimension of its own for that.
void require_batched(const at::Tensor& tensor, const MeshContext& mesh);

/// Throws unless a sequence of this length can be split, or need not be.
void require_splittable(std::int64_t length, const MeshContext& mesh);

}  // namespace rankwise::runtime
