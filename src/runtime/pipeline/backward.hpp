#pragma once

#include "runtime/trainer/context.hpp"

namespace rankwise::parallel {

/// The backward pass of one call, whole or in two parts that give the very same gradients.
///
/// A node of autograd's graph computes a gradient only for the edges that it has. So the nodes that lead to both the
/// inputs and a weight run twice, each time with one kind of edge taken away. All others run once.
class Backward {
 public:
  Backward();
  Backward(Backward&&) noexcept;
  Backward& operator=(Backward&&) noexcept;
  ~Backward();

  /// Makes the next input one whose gradient is wanted, or not. Nothing else may refer to the tensor.
  void admit(const at::Tensor& input, bool wants_gradient);

  /// Keeps the outputs' place in the graph, and not their values.
  void set_outputs(const Tensors& outputs);

  // `gradients` has an entry for each output, which may be undefined, and the result has one for each input.
  // `markers` are further roots, whose hooks run in every part.
  Tensors whole(const Tensors& gradients, const Tensors& markers = {});
  Tensors input_part(const Tensors& gradients, const Tensors& markers = {});
  void weight_part(const Tensors& markers = {});

 private:
  struct Graph;
  std::unique_ptr<Graph> graph_;
};

}  // namespace rankwise::parallel
