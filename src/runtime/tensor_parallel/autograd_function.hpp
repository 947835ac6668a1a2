#pragma once

#include <functional>

#include "runtime/trainer/context.hpp"

namespace rankwise::parallel {

/// What the forward pass of a step gives. Neither pass is recorded by autograd.
struct Computed {
  Tensors outputs;
  /// From the outputs' gradients and `saved` to the inputs' gradients. It must not itself hold an input or an output.
  std::function<Tensors(const Tensors& gradients, const Tensors& saved)> backward;
  Tensors saved{};
};

/// Makes one node of autograd's graph from two functions. `inputs` must all be defined.
Tensors differentiable(const Tensors& inputs, const std::function<Computed()>& forward);

}  // namespace rankwise::parallel
