#pragma once

#include <torch/optim/optimizer.h>

#include "runtime/wrapper/wrapper.hpp"

// Saves and loads a Trainer's model, optimizer and progress as one safetensors file.
namespace rankwise::runtime {

/// The Trainer's own state in a checkpoint.
struct Progress {
  std::int64_t steps = 0;
  double loss_scale = 1;
  std::int64_t steps_at_scale = 0;
};

void save_checkpoint(const std::filesystem::path& file, const Wrapper& model, const torch::optim::Optimizer& optimizer,
                     const Progress& progress);

Progress load_checkpoint(const std::filesystem::path& file, const Wrapper& model, torch::optim::Optimizer& optimizer);

}  // namespace rankwise::runtime
