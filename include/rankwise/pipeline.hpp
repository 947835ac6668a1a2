#pragma once

#include "rankwise/microbatch.hpp"
#include "rankwise/parallel.hpp"
#include "rankwise/schedule.hpp"

namespace rankwise {

/// Of these options, only the precision in `sharding` changes the bits of the result.
struct PipelineOptions {
  /// Called with the size of "pp" and the number of microbatches that go through each pipeline in a step.
  std::function<Schedule(int ranks, int microbatches)> schedule = Schedule::one_f_one_b;
  /// The cost of each layer, in any unit, by which the stages are balanced. Empty means equal costs.
  std::vector<double> costs{};
  /// Applies to the parameters that no wrapper has sharded.
  ShardOptions sharding{};
};

/// A model as a chain of layers, divided into stages that run on the ranks along "pp". Train it with a Trainer. Every
/// rank of the mesh must add all the layers, and make the same calls.
class Pipeline : public AnyParallel {
 public:
  /// `model` gives the parameters their names, and its `forward` is never called. It may still be empty.
  Pipeline(std::shared_ptr<torch::nn::Module> model, const Mesh& mesh, int layers, const PipelineOptions& options = {});

  /// Adds the next layer: a module or a wrapper. The layer is called with the results of the layer before, or the
  /// microbatch's positional arguments, and then the `named` ones. Its result is a tensor, or a tuple or vector of
  /// them. The other stages' ranks free its parameters.
  void add(const auto& module, const std::vector<std::string>& named = {}) {
    const auto wrapped = runtime::wrap(module, mesh(), [](const AnyParallel& /*wrapper*/) {});
    const auto call = [wrapped](auto&... each) -> std::decay_t<decltype(wrapped->forward(each...))> {
      return wrapped(each...);
    };
    add({wrapped.ptr()}, call, named);
  }

  /// Adds a function as the next layer. It may use only the parameters of `modules`, which other layers may share.
  template <typename Function>
    requires(!std::is_convertible_v<Function, std::vector<std::string>>)
  void add(const std::vector<std::shared_ptr<torch::nn::Module>>& modules, Function forward,
           const std::vector<std::string>& named = {}) {
    add_layer(modules, named, [forward](const runtime::Tensors& inputs) mutable { return apply(forward, inputs); });
  }

  /// The last layer's results for each microbatch, on every rank and with no gradients.
  [[nodiscard]] std::vector<Arguments> forward(const std::vector<Arguments>& microbatches) const;

  torch::nn::Module* operator->() const;
  [[nodiscard]] const Schedule& schedule() const;
  [[nodiscard]] int stage_of(int layer) const;

 private:
  using Layer = std::function<std::optional<runtime::Tensors>(const runtime::Tensors&)>;
  static constexpr size_t kMostArguments = 12;

  /// Calls `function` with `inputs` as separate arguments. Empty if it does not take that many tensors.
  template <typename Function, typename... Taken>
  static std::optional<runtime::Tensors> apply(Function& function, const runtime::Tensors& inputs, Taken&&... taken) {
    if constexpr (sizeof...(taken) < kMostArguments) {
      if (sizeof...(taken) < inputs.size()) {
        return apply(function, inputs, taken..., at::Tensor(inputs[sizeof...(taken)]));
      }
    }
    if constexpr (sizeof...(taken) > 0) {
      if constexpr (std::is_invocable_v<Function&, Taken&...>) {
        if (sizeof...(taken) == inputs.size()) {
          auto result = function(taken...);
          return runtime::tensors_in(result);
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
