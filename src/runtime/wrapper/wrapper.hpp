#pragma once

#include "rankwise/wrapper.hpp"
#include "runtime/trainer/parameter.hpp"

namespace rankwise {
struct ShardOptions;
}  // namespace rankwise

namespace rankwise::parallel {

struct Stages;
struct Unit;

/// Runs a module by blocks, for tensor or sequence parallelism.
class Split {
 public:
  virtual ~Split() = default;
  virtual Tensors run(const Tensors& inputs, const Forward& forward) = 0;
};

/// A lone layer whose weight is cut by its outputs, and so can make logits block by block.
struct Head {
  std::shared_ptr<Parameter> weight;
  std::shared_ptr<Parameter> bias{};
};

/// The one record of how a module is wrapped.
struct Wrapper {
  static Wrapper& of(const AnyParallel& module) { return module.wrapper(); }

  /// Calls `body` as the module would be: recorded, and with its parameters whole.
  Tensors around(Tensors inputs, const Forward& body);

  /// The same, with no record.
  Tensors in_unit(Tensors inputs, const Forward& body) const;

  /// Throws unless the module can still be given a Split.
  void require_unwrapped(std::string_view operation) const;

  std::shared_ptr<torch::nn::Module> module;
  std::shared_ptr<Context> mesh;
  std::shared_ptr<Unit> unit{};
  std::unique_ptr<Split> split{};
  std::optional<Head> head{};
  std::shared_ptr<Stages> stages{};  ///< If it is the model of a Pipeline.
};

/// Gives the wrapper a unit of the parameters that no inner wrapper has sharded.
void make_unit(Wrapper& wrapper, const ShardOptions& options, const char* operation);

/// Null if the module is not wrapped.
std::shared_ptr<Wrapper> wrapper_of(const torch::nn::Module& module, const Context& mesh);

/// The module itself, under the name "", and all below it.
std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> modules_of(
    const std::shared_ptr<torch::nn::Module>& module);

}  // namespace rankwise::parallel
