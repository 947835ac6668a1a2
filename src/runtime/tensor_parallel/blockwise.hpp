#pragma once

#include "runtime/trainer/wrapper.hpp"

namespace rankwise::parallel {

/// Calls `body` for this rank's `count` blocks, which begin at `first`. Each has random numbers of its own. All use the
/// `shared` parameters, whose gradients are summed over the blocks of all ranks of `group`.
void for_each_block(std::int64_t first, std::int64_t count, const Tensors& shared, const Group& group, Context& mesh,
                    const std::function<void(std::int64_t index)>& body);

/// The module's parameters that are not cut. From now on the caller answers for their gradients.
std::vector<std::shared_ptr<Parameter>> claim_uncut(const torch::nn::Module& module, Context& mesh);

Tensors tensors_of(const std::vector<std::shared_ptr<Parameter>>& uncut);

/// Runs `trial` with no gradients, no recording and random numbers of its own. The module is in the given mode, and its
/// parameters that are not cut are moved at random.
void try_out(const std::shared_ptr<torch::nn::Module>& module, bool training, Context& mesh,
             const std::function<void()>& trial);

/// Whether two ways of computing one thing differ by no more than rounding could explain.
bool agree(const at::Tensor& actual, const at::Tensor& expected);

}  // namespace rankwise::parallel
