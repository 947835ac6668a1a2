#pragma once

#include <ATen/core/Tensor.h>

#include "check/record/recorder.hpp"

// Connects ATen's tensors, on any device, to the recorder, which does not use LibTorch.
namespace rankwise::check {

/// `data` must be dense. Dtypes that a trace does not hold are widened without loss.
LocalTensor local_tensor(at::Tensor data, std::optional<Placement> placement = std::nullopt);

/// Applies `perturb` in place, unseen by autograd. Leaves a tensor with gaps or overlaps in memory as it is.
void perturb_tensor(const at::Tensor& target, tensor::DType precision, std::uint64_t seed, int units);

/// A copy on the CPU.
at::Tensor to_aten(const tensor::TensorView& values);

/// A copy, on the CPU, of the tensor in a file of a trace.
at::Tensor load_tensor(const std::filesystem::path& file);

}  // namespace rankwise::check
