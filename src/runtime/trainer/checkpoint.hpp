#pragma once

#include "runtime/trainer/wrapper.hpp"

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace rankwise::parallel {

/// What a Trainer has of its own.
struct Progress {
  std::int64_t steps = 0;
  double loss_scale = 1;
  std::int64_t steps_at_scale = 0;
};

void save_checkpoint(const std::filesystem::path& file, const Wrapper& model, const torch::optim::Optimizer& optimizer,
                     const Progress& progress);

Progress load_checkpoint(const std::filesystem::path& file, const Wrapper& model, torch::optim::Optimizer& optimizer);

}  // namespace rankwise::parallel
