#pragma once

#include "runtime/wrapper/wrapper.hpp"

// What tensor and sequence parallelism share: running a module once for each block.
namespace rankwise::runtime {

/// Calls `body` for this rank's `count` blocks, which begin at `first`. Each has random numbers of its own. All use the
/// `shared` parameters, whose gradients are summed over the blocks of all ranks of `group`.
void for_each_block(std::int64_t first, std::int64_t count, const Tensors& shared, const Group& group,
                    MeshContext& mesh, const std::function<void(std::int64_t index)>& body);

/// Returns the module's parameters that are not cut. From now on the caller must sum their gradients over the blocks.
std::vector<std::shared_ptr<Parameter>> claim_uncut(const torch::nn::Module& module, MeshContext& mesh);

Tensors tensors_of(const std::vector<std::shared_ptr<Parameter>>& uncut);

/// Runs `trial` with no gradients, no recording and random numbers of its own. The module is in the given mode, and its
/// parameters that are not cut are perturbed at random.
void run_trial(const std::shared_ptr<torch::nn::Module>& module, bool training, MeshContext& mesh,
               const std::function<void()>& trial);

/// Whether two results differ by no more than rounding could explain.
bool is_close(const at::Tensor& actual, const at::Tensor& reference);

}  // namespace rankwise::runtime
