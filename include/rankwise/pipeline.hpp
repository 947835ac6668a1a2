#pragma once

#include "rankwise/microbatch.hpp"
#include "rankwise/parallel.hpp"
#include "rankwise/schedule.hpp"

namespace rankwise {

/// None of these changes a bit of the result, except the precision.
struct PipelineOptions {
  /// Called with the size of "pp" and the number of microbatches that go through each pipeline in a step.
  std::function<Schedule(int ranks, int microbatches)> schedule = Schedule::one_f_one_b;
  /// One for each layer, in any unit, by which the stages are balanced. Empty means equal.
  std::vector<double> costs{};
  /// For the parameters that no wrapper has sharded.
  ShardOptions sharding{};
};

/// A model as a chain of layers, which are dealt out in runs, the stages, to the ranks along "pp". Train it with a
/// Trainer. Every rank of the mesh must add all the layers, and make the same calls.
class Pipeline : public AnyParallel {
 public:
  /// `model` gives the parameters their names, and its `forward` is never called. It may still be empty.
  Pipeline(std::shared_ptr<torch::nn::Module> model, const Mesh& mesh, int layers, const PipelineOptions& options = {});

  /// The next layer: a module or a wrapper. It is called with the results of the layer before, or the microbatch's
  /// positional arguments, and then the `named` ones. Its result is a tensor, or a tuple or vector of them. The other
  /// stages' ranks free its parameters.
  void add(const auto& module, const std::vector<std::string>& named = {}) {
    const auto wrapped = parallel::wrap(module, mesh(), [](const AnyParallel& /*wrapper*/) {});
    const auto call = [wrapped](auto&... each) -> std::decay_t<decltype(wrapped->forward(each...))> {
      return wrapped(each...);
    };
    add({wrapped.ptr()}, call, named);
  }

  /// The same for a function, which uses no parameters but those of `modules`. Layers may share a module or a weight.
  template <typename Function>
    requires(!std::is_convertible_v<Function, std::vector<std::string>>)
  void add(const std::vector<std::shared_ptr<torch::nn::Module>>& modules, Function forward,
           const std::vector<std::string>& named = {}) {
    add_layer(modules, named, [forward](const parallel::Tensors& inputs) mutable { return apply(forward, inputs); });
  }

  /// The last layer's results for each microbatch, on every rank and with no gradients.
  [[nodiscard]] std::vector<Arguments> forward(const std::vector<Arguments>& microbatches) const;

  torch::nn::Module* operator->() const;
  [[nodiscard]] const Schedule& schedule() const;
  [[nodiscard]] int stage_of(int layer) const;

 private:
  using Layer = std::function<std::optional<parallel::Tensors>(const parallel::Tensors&)>;
  static constexpr size_t kMostArguments = 12;

  /// Nothing if the function does not take that many tensors.
  template <typename Function, typename... Taken>
  static std::optional<parallel::Tensors> apply(Function& function, const parallel::Tensors& inputs, Taken&&... taken) {
    if constexpr (sizeof...(taken) < kMostArguments) {
      if (sizeof...(taken) < inputs.size()) {
        return apply(function, inputs, taken..., at::Tensor(inputs[sizeof...(taken)]));
      }
    }
    if constexpr (sizeof...(taken) > 0) {
      if constexpr (std::is_invocable_v<Function&, Taken&...>) {
        if (sizeof...(taken) == inputs.size()) {
          auto result = function(taken...);
          return parallel::tensors_in(result);
        }
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] const Mesh& mesh() const;
  void add_layer(const std::vector<std::shared_ptr<torch::nn::Module>>& modules, const std::vector<std::string>& named,
                 Layer layer);
};

}  // namespace rankwise
