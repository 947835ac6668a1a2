#include <ATen/CPUGeneratorImpl.h>

#include "rankwise/trainer.hpp"
#include "runtime/mesh/random.hpp"

namespace rankwise {

Sampler::Sampler(std::int64_t examples, std::int64_t microbatch_size, const Mesh& mesh, bool shuffle)
    : examples_(examples),
      size_(microbatch_size),
      microbatches_(mesh.options().microbatches),
      seed_(shuffle ? std::optional(mesh.options().seed) : std::nullopt) {
  TORCH_CHECK_VALUE(examples > 0 && microbatch_size > 0, "Sampler: expected positive sizes, got ", examples,
                    " examples in microbatches of ", microbatch_size);
}

at::Tensor Sampler::operator()(std::int64_t step, std::int64_t microbatch) {
  TORCH_CHECK_VALUE(step >= 0 && microbatch >= 0 && microbatch < microbatches_, "Sampler: there is no microbatch ",
                    microbatch, " in step ", step, "; a step has ", microbatches_);
  std::vector<at::Tensor> runs;
  const std::int64_t first = ((step * microbatches_) + microbatch) * size_;
  for (std::int64_t next = first; next < first + size_; next += runs.back().numel()) {
    if (std::exchange(epoch_, next / examples_) != next / examples_) {
      // The complement makes these seeds differ from dropout's.
      order_ = seed_ ? at::randperm(examples_, at::detail::createCPUGenerator(runtime::subkey(~*seed_, epoch_)),
                                    at::TensorOptions(at::kLong))
                     : at::arange(examples_, at::kLong);
    }
    runs.push_back(order_.slice(0, next % examples_, (next % examples_) + first + size_ - next));
  }
  return at::cat(runs);
}

}  // namespace rankwise
