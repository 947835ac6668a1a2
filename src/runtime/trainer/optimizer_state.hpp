#pragma once

#include <torch/optim/optimizer.h>

namespace rankwise::parallel {

/// Reads and makes the state that one of LibTorch's optimizers keeps for a parameter.
struct StateFormat {
  using State = torch::optim::OptimizerParamState;

  struct Field {
    std::string name;
    std::function<at::Tensor&(State&)> of;  ///< Shaped like the parameter, or undefined.
  };

  /// Throws c10::ValueError for an optimizer whose state is not known.
  static StateFormat of(const torch::optim::Optimizer& optimizer);

  std::string name;
  std::function<std::unique_ptr<State>()> make;
  std::function<std::int64_t&(State&)> step;  ///< Empty if it counts none.
  std::vector<Field> fields;
};

}  // namespace rankwise::parallel
