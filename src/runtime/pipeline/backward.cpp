#include "runtime/trainer/backward.hpp"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <deque>
#include <unordered_map>
#include <unordered_set>

namespace rankwise::parallel {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using NodePtr = decltype(Edge::function);

/// PyTorch's releases differ in the kind of pointer.
template <typename Own, typename... Arguments>
NodePtr make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Own>) {
    return c10::make_intrusive<Own>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Own>(std::forward<Arguments>(arguments)...);
  }
}

/// Where the inputs' gradients arrive.
struct Inlet final : Node {
  Tensors apply(Tensors&& given) override {
    gradients = std::move(given);
    return {};
  }

  Tensors gradients;
};

/// Passes on what another node has computed, at that node's place in the order in which autograd adds gradients.
struct OutputRelay final : Node {
  OutputRelay(std::uint64_t place, edge_list edges) : Node(place, std::move(edges)) {}
  Tensors apply(Tensors&& given) override { return std::move(given); }
};

struct Roots {
  void add(Edge edge, const at::Tensor& gradient) {
    if (edge.is_valid() && gradient.defined()) {
      edges.push_back(std::move(edge));
      gradients.push_back(gradient);
    }
  }

  void run(const Tensors& markers, bool keep_graph) && {
    for (const at::Tensor& marker : markers) {
      add(torch::autograd::impl::gradient_edge(marker), marker.detach());
    }
    if (edges.empty()) {
      return;
    }
    // An accelerator's thread would start on the first roots while the others are being queued. So it queues them.
    const NodePtr gate = make_node<OutputRelay>(0, std::exchange(edges, {}));
    for (const at::Tensor& gradient : gradients) {
      edges.emplace_back(gate, gate->add_input_metadata(gradient));
    }
    torch::autograd::Engine::get_default_engine().execute(edges, gradients, keep_graph, false, true);
  }

  edge_list edges;
  Tensors gradients;
};

/// A node that leads to both the inputs and a weight.
struct Fork {
  NodePtr node;
  edge_list to_weights;  ///< In the places of the node's own edges, and invalid in the others.
  Tensors given{};
  Tensors computed{};  ///< For `to_weights`, by a node that takes no notice of which edges it has.
};

struct ForkHook final : torch::autograd::FunctionPostHook {
  explicit ForkHook(Fork& watched) : fork(watched) {}

  Tensors operator()(const Tensors& outputs, const Tensors& inputs) override {
    fork.given = inputs;
    fork.computed.resize(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      fork.computed[i] = fork.to_weights[i].is_valid() ? outputs[i] : at::Tensor();
    }
    return outputs;
  }

  Fork& fork;
};

struct NodeSet {
  [[nodiscard]] bool contains(const Edge& edge) const { return members.contains(edge.function.get()); }

  std::vector<NodePtr> in_order;  ///< As they were found, which does not depend on addresses.
  std::unordered_set<const Node*> members;
};

/// The nodes below `roots` from which `target` can be reached, itself included.
NodeSet nodes_leading_to(const NodePtr& target, const edge_list& roots) {
  std::unordered_map<const Node*, std::vector<NodePtr>> parents;
  std::unordered_set<const Node*> seen;
  std::vector<NodePtr> pending;
  std::ranges::transform(roots, std::back_inserter(pending), &Edge::function);
  while (!pending.empty()) {
    const NodePtr node = std::move(pending.back());
    pending.pop_back();
    if (node && seen.insert(node.get()).second) {
      for (const Edge& edge : node->next_edges()) {
        parents[edge.function.get()].push_back(node);
        pending.push_back(edge.function);
      }
    }
  }
  NodeSet found;
  for (pending = {target}; !pending.empty();) {
    const NodePtr node = std::move(pending.back());
    pending.pop_back();
    if (found.members.insert(node.get()).second) {
      found.in_order.push_back(node);
      std::ranges::copy(parents[node.get()], std::back_inserter(pending));
    }
  }
  return found;
}

/// An in-place change of a view has an inner node, which must have the same edges but for the first.
void pass_edges_inward(Node& node) {
  if (const auto* outer = dynamic_cast<torch::autograd::CopySlices*>(&node); outer != nullptr && outer->fn) {
    std::copy(node.next_edges().begin() + 1, node.next_edges().end(), outer->fn->next_edges().begin() + 1);
  }
}

/// Leaves the node with only its edges to weights, and adds the roots that make it compute their gradients.
void defer(Fork& fork, Roots& roots) {
  Node& node = *fork.node;
  bool is_computed = !fork.computed.empty();
  for (size_t i = 0; is_computed && i < fork.to_weights.size(); ++i) {
    is_computed = fork.computed[i].defined() == fork.to_weights[i].is_valid();
  }
  if (is_computed) {
    node.release_variables();
    const NodePtr relay = make_node<OutputRelay>(node.sequence_nr(), std::move(fork.to_weights));
    for (const at::Tensor& gradient : fork.computed) {
      gradient.defined() ? roots.add({relay, relay->add_input_metadata(gradient)}, gradient)
                         : void(relay->add_input_metadata(Node::undefined_input()));
    }
    return;
  }
  // What it was given has passed through these already.
  node.tensor_pre_hooks().clear();
  node.pre_hooks().clear();
  node.retains_grad_hooks().clear();
  node.next_edges() = std::move(fork.to_weights);
  pass_edges_inward(node);
  for (std::uint32_t i = 0; i < fork.given.size(); ++i) {
    roots.add({fork.node, i}, fork.given[i]);
  }
}

}  // namespace

struct Backward::Graph {
  Roots take_roots(const Tensors& gradients) {
    Roots roots;
    for (size_t i = 0; Edge& output : std::exchange(outputs, {})) {
      roots.add(std::move(output), gradients.at(i++));
    }
    return roots;
  }

  [[nodiscard]] Tensors take_gradients() const {
    Tensors gradients = std::exchange(static_cast<Inlet&>(*inlet).gradients, {});
    gradients.resize(inlet->num_inputs());
    return gradients;
  }

  NodePtr inlet = make_node<Inlet>();
  bool has_input_part = false;
  edge_list outputs;
  Roots deferred;
};

Backward::Backward() : graph_(std::make_unique<Graph>()) {}
Backward::Backward(Backward&&) noexcept = default;
Backward& Backward::operator=(Backward&&) noexcept = default;
Backward::~Backward() = default;

void Backward::admit(const at::Tensor& input, bool wants_gradient) {
  graph_->has_input_part = graph_->has_input_part || wants_gradient;
  torch::autograd::set_history(wants_gradient ? input : at::Tensor(), graph_->inlet);
}

void Backward::set_outputs(const Tensors& outputs) {
  for (const at::Tensor& output : outputs) {
    graph_->outputs.push_back(output.defined() ? torch::autograd::impl::gradient_edge(output) : Edge());
  }
}

Tensors Backward::whole(const Tensors& gradients, const Tensors& markers) {
  graph_->take_roots(gradients).run(markers, false);
  return graph_->take_gradients();
}

Tensors Backward::input_part(const Tensors& gradients, const Tensors& markers) {
  const Roots all = graph_->take_roots(gradients);
  const NodeSet on_the_way = nodes_leading_to(graph_->inlet, all.edges);
  Roots now;
  for (size_t i = 0; i < all.edges.size(); ++i) {
    (on_the_way.contains(all.edges[i]) ? now : graph_->deferred).add(all.edges[i], all.gradients[i]);
  }
  if (!graph_->has_input_part) {
    return graph_->take_gradients();
  }

  std::deque<Fork> forks;
  for (const NodePtr& node : on_the_way.in_order) {
    edge_list to_weights(node->num_outputs());
    for (size_t i = 0; Edge& edge : node->next_edges()) {
      to_weights[i++] = on_the_way.contains(edge) ? Edge() : std::exchange(edge, {});
    }
    if (std::ranges::any_of(to_weights, &Edge::is_valid)) {
      pass_edges_inward(*node);
      node->add_post_hook(std::make_unique<ForkHook>(forks.emplace_back(Fork{node, std::move(to_weights)})));
    }
  }
  std::move(now).run(markers, true);

  std::unordered_set<const Node*> kept;
  for (Fork& fork : forks) {
    fork.node->post_hooks().pop_back();
    kept.insert(fork.node.get());
    defer(fork, graph_->deferred);
  }
  for (const NodePtr& node : on_the_way.in_order) {
    kept.contains(node.get()) ? void() : node->release_variables();
  }
  return graph_->take_gradients();
}

void Backward::weight_part(const Tensors& markers) { std::exchange(graph_->deferred, {}).run(markers, false); }

}  // namespace rankwise::parallel
