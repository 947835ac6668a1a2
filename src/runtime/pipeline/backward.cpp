#include "runtime/pipeline/backward.hpp"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <deque>
#include <unordered_map>
#include <unordered_set>

namespace rankwise::runtime {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using NodePtr = decltype(Edge::function);

/// PyTorch's releases differ in the kind of pointer that owns a Node.
template <typename Own, typename... Arguments>
NodePtr make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Own>) {
    return c10::make_intrusive<Own>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Own>(std::forward<Arguments>(arguments)...);
  }
}

struct InputCollector final : Node {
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

/// A node that leads to both the inputs and a weight.
struct SplitNode {
  NodePtr node;
  edge_list to_weights;  ///< At the indices of the node's own edges; invalid elsewhere.
  Tensors given{};
  Tensors computed{};  ///< Gradients for `to_weights`, from a node that ignores which edges it has.
};

struct SplitNodeHook final : torch::autograd::FunctionPostHook {
  explicit SplitNodeHook(SplitNode& watched) : split(watched) {}

  Tensors operator()(const Tensors& outputs, const Tensors& inputs) override {
    split.given = inputs;
    split.computed.resize(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      split.computed[i] = split.to_weights[i].is_valid() ? outputs[i] : at::Tensor();
    }
    return outputs;
  }

  SplitNode& split;
};

struct NodeSet {
  [[nodiscard]] bool contains(const Edge& edge) const { return members.contains(edge.function.get()); }

  std::vector<NodePtr> in_order;  ///< In order of discovery, which does not depend on addresses.
  std::unordered_set<const Node*> members;
};

/// The nodes below `roots` from which `target` can be reached, itself included.
NodeSet nodes_leading_to(const NodePtr& target, const edge_list& roots) {
  std::unordered_map<const Node*, std::vector<NodePtr>> parents;
  std::unordered_set<const Node*> seen;
  std::vector<NodePtr> pending = c10::fmap(roots, [](const Edge& root) { return root.function; });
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
void defer(SplitNode& split, BackwardRoots& roots) {
  Node& node = *split.node;
  bool is_computed = !split.computed.empty();
  for (size_t i = 0; is_computed && i < split.to_weights.size(); ++i) {
    is_computed = split.computed[i].defined() == split.to_weights[i].is_valid();
  }
  if (is_computed) {
    node.release_variables();
    const NodePtr relay = make_node<OutputRelay>(node.sequence_nr(), std::move(split.to_weights));
    for (const at::Tensor& gradient : split.computed) {
      gradient.defined() ? roots.add({relay, relay->add_input_metadata(gradient)}, gradient)
                         : void(relay->add_input_metadata(Node::undefined_input()));
    }
    return;
  }
  // The gradients in `given` have already passed through these hooks.
  node.tensor_pre_hooks().clear();
  node.pre_hooks().clear();
  node.retains_grad_hooks().clear();
  node.next_edges() = std::move(split.to_weights);
  pass_edges_inward(node);
  for (std::uint32_t i = 0; i < split.given.size(); ++i) {
    roots.add({split.node, i}, split.given[i]);
  }
}

}  // namespace

void BackwardRoots::add(Edge edge, const at::Tensor& gradient) {
  if (edge.is_valid() && gradient.defined()) {
    edges.push_back(std::move(edge));
    gradients.push_back(gradient);
  }
}

void BackwardRoots::run(const Tensors& markers, bool keep_graph) && {
  for (const at::Tensor& marker : markers) {
    add(torch::autograd::impl::gradient_edge(marker), marker.detach());
  }
  if (edges.empty()) {
    return;
  }
  // An accelerator's thread would start on the first roots while others are being queued, so one node queues them all.
  const NodePtr entry = make_node<OutputRelay>(0, std::exchange(edges, {}));
  for (const at::Tensor& gradient : gradients) {
    edges.emplace_back(entry, entry->add_input_metadata(gradient));
  }
  torch::autograd::Engine::get_default_engine().execute(edges, gradients, keep_graph, false, true);
}

Backward::Backward() : collector_(make_node<InputCollector>()) {}

BackwardRoots Backward::take_roots(const Tensors& gradients) {
  BackwardRoots roots;
  for (size_t i = 0; Edge& output : std::exchange(outputs_, {})) {
    roots.add(std::move(output), gradients.at(i++));
  }
  return roots;
}

Tensors Backward::take_gradients() {
  Tensors gradients = std::exchange(static_cast<InputCollector&>(*collector_).gradients, {});
  gradients.resize(collector_->num_inputs());
  return gradients;
}

void Backward::add_input(const at::Tensor& input, bool wants_gradient) {
  has_input_part_ = has_input_part_ || wants_gradient;
  torch::autograd::set_history(wants_gradient ? input : at::Tensor(), collector_);
}

void Backward::set_outputs(const Tensors& outputs) {
  for (const at::Tensor& output : outputs) {
    outputs_.push_back(output.defined() ? torch::autograd::impl::gradient_edge(output) : Edge());
  }
}

Tensors Backward::whole(const Tensors& gradients, const Tensors& markers) {
  take_roots(gradients).run(markers, false);
  return take_gradients();
}

Tensors Backward::input_part(const Tensors& gradients, const Tensors& markers) {
  const BackwardRoots all = take_roots(gradients);
  const NodeSet to_inputs = nodes_leading_to(collector_, all.edges);
  BackwardRoots now;
  for (size_t i = 0; i < all.edges.size(); ++i) {
    (to_inputs.contains(all.edges[i]) ? now : deferred_).add(all.edges[i], all.gradients[i]);
  }
  if (!has_input_part_) {
    return take_gradients();
  }

  std::deque<SplitNode> splits;
  for (const NodePtr& node : to_inputs.in_order) {
    edge_list to_weights(node->num_outputs());
    for (size_t i = 0; Edge& edge : node->next_edges()) {
      to_weights[i++] = to_inputs.contains(edge) ? Edge() : std::exchange(edge, {});
    }
    if (std::ranges::any_of(to_weights, &Edge::is_valid)) {
      pass_edges_inward(*node);
      node->add_post_hook(std::make_unique<SplitNodeHook>(splits.emplace_back(SplitNode{node, std::move(to_weights)})));
    }
  }
  std::move(now).run(markers, true);

  std::unordered_set<const Node*> kept;
  for (SplitNode& split : splits) {
    split.node->post_hooks().pop_back();
    kept.insert(split.node.get());
    defer(split, deferred_);
  }
  for (const NodePtr& node : to_inputs.in_order) {
    kept.contains(node.get()) ? void() : node->release_variables();
  }
  return take_gradients();
}

void Backward::weight_part(const Tensors& markers) { std::exchange(deferred_, {}).run(markers, false); }

}  // namespace rankwise::runtime
