#pragma once

#include "rankwise/microbatch.hpp"
#include "runtime/trainer/buffers.hpp"
#include "runtime/trainer/wrapper.hpp"

// Runs this rank's actions of a pipeline's schedule.
namespace rankwise::parallel {

struct StepOfStages {
  std::function<Arguments(std::int64_t microbatch)> arguments;
  std::function<at::Tensor(const Tensors& results, const Arguments&)> loss;
  double seed;                            ///< The gradient of each loss.
  std::uint64_t key;                      ///< Of the step's random numbers.
  std::map<int, BufferChanges>& buffers;  ///< Of this rank's layers.
};

/// Leaves the gradients with the buckets, whose step must have begun. The last stage's rank gets each turn's loss.
Tensors train_by_stages(const Wrapper& model, const StepOfStages& step);

std::vector<Arguments> infer_by_stages(const Wrapper& model, const std::vector<Arguments>& microbatches);

}  // namespace rankwise::parallel
