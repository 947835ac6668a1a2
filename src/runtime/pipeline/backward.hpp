#pragma once

#include <torch/csrc/autograd/function.h>

#include "runtime/backend/blocking_collectives.hpp"

namespace rankwise::runtime {

/// The edges at which a run of autograd's engine starts, each with its gradient.
struct BackwardRoots {
  void add(torch::autograd::Edge edge, const at::Tensor& gradient);
  void run(const Tensors& markers, bool keep_graph) &&;

  torch::autograd::edge_list edges;
  Tensors gradients;
};

/// The backward pass of one call, whole or in two parts that give the very same gradients.
///
/// A node of autograd's graph computes a gradient only for the edges that it has. So the nodes that lead to both the
/// inputs and a weight run twice, each time with one kind of edge taken away. All others run once.
class Backward {
 public:
  Backward();

  /// Registers the next input, with or without a gradient. Nothing else may refer to the tensor.
  void add_input(const at::Tensor& input, bool wants_gradient);

  /// Keeps the outputs' place in the graph, and not their values.
  void set_outputs(const Tensors& outputs);

  // `gradients` has an entry for each output, which may be undefined, and the result has one for each input.
  // `markers` are further roots, whose hooks run in every part.
  Tensors whole(const Tensors& gradients, const Tensors& markers = {});
  Tensors input_part(const Tensors& gradients, const Tensors& markers = {});
  void weight_part(const Tensors& markers = {});

 private:
  BackwardRoots take_roots(const Tensors& gradients);
  Tensors take_gradients();

  decltype(torch::autograd::Edge::function) collector_;
  bool has_input_part_ = false;
  torch::autograd::edge_list outputs_;
  BackwardRoots deferred_;
};

}  // namespace rankwise::runtime
