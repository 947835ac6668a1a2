#pragma once

#include <torch/optim/optimizer.h>

#include "rankwise/pipeline.hpp"

namespace rankwise {

/// Keeps small float16 gradients from vanishing. An overflow skips the step and halves the scale.
struct LossScaling {
  double initial = 65536;               ///< A power of two, so that scaling rounds nothing.
  std::int64_t growth_interval = 2000;  ///< The scale doubles after this many steps with no overflow.
};

/// Runs the steps of a Pipeline, or a model from `replicate` or `fully_shard`. Every rank must make the same calls.
class Trainer {
 public:
  explicit Trainer(const AnyParallel& model, std::optional<LossScaling> scaling = std::nullopt);
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  /// Calls `loss` for each of this rank's microbatches, with its number within the step, and runs its backward pass.
  /// Replaces the parameters' gradients with those of the mean loss over all microbatches, and returns that mean.
  /// Meanwhile the default generators are seeded by step and microbatch, so dropout does not depend on the rank.
  double accumulate(const std::function<at::Tensor(std::int64_t microbatch)>& loss);

  /// The form for a Pipeline. Every stage's rank calls `arguments` once for each microbatch. `loss` is given the last
  /// layer's results and those arguments; with no such function, the last layer's first result is the loss.
  double accumulate(const std::function<Arguments(std::int64_t microbatch)>& arguments,
                    const std::function<at::Tensor(const std::vector<at::Tensor>&, const Arguments&)>& loss = {});

  /// Returns the 2-norm of the whole model's gradient, from before it was clipped.
  double clip_grad_norm(double max_norm);

  /// Returns false if loss scaling skipped the update. The step counts either way.
  bool step(torch::optim::Optimizer& optimizer);

  [[nodiscard]] std::int64_t steps() const;
  [[nodiscard]] double loss_scale() const;

  /// Writes one safetensors file with the model, the optimizer's state and learning rates, the step and the loss scale.
  /// The file loads at any layout. The mesh's first rank writes it, and replaces an older file atomically.
  void save(const std::filesystem::path& file, const torch::optim::Optimizer& optimizer) const;

  /// Every rank reads its own part. A file that does not fit changes nothing.
  void load(const std::filesystem::path& file, torch::optim::Optimizer& optimizer);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Assigns the examples of a data set to microbatches, reshuffled in each epoch. There is no state to save.
class Sampler {
 public:
  Sampler(std::int64_t examples, std::int64_t microbatch_size, const Mesh& mesh, bool shuffle = true);

  /// The int64 indices of one microbatch, which may span two epochs, so that no example is dropped or repeated.
  [[nodiscard]] at::Tensor operator()(std::int64_t step, std::int64_t microbatch);

 private:
  std::int64_t examples_;
  std::int64_t size_;
  std::int64_t microbatches_;
  std::optional<std::uint64_t> seed_;
  std::int64_t epoch_ = -1;
  at::Tensor order_;
};

}  // namespace rankwise
