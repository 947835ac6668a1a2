#pragma once

#include "rankwise/wrapper.hpp"
#include "runtime/wrapper/parameter.hpp"

// The state behind the public wrappers, which each kind of parallelism extends.
namespace rankwise::runtime {

struct Stages;

/// Runs a module by blocks, for tensor or sequence parallelism.
class BlockRunner {
 public:
  virtual ~BlockRunner() = default;
  virtual Tensors run(const Tensors& inputs, const Forward& forward) = 0;
};

/// A lone layer whose weight is cut by its outputs, and so can make logits block by block.
struct Head {
  std::shared_ptr<Parameter> weight;
  std::shared_ptr<Parameter> bias{};
};

/// The kinds of parallelism applied to one module. All wrappers of that module share it.
struct Wrapper {
  static Wrapper& of(const AnyParallel& module) { return module.wrapper(); }

  /// Runs `body` as a call of the module: recorded for `rankwise check`, and with the parameters gathered.
  Tensors call(Tensors inputs, const Forward& body);

  Tensors call_unrecorded(Tensors inputs, const Forward& body) const {
    return sharded_call ? sharded_call(std::move(inputs), body) : body(inputs);
  }

  /// Throws unless the module can still be given a BlockRunner.
  void require_unwrapped(std::string_view operation) const;

  std::shared_ptr<torch::nn::Module> module;
  std::shared_ptr<MeshContext> mesh;
  /// Set by data parallelism. Calls `body` with the module's parameters gathered and the inputs in their dtype.
  std::function<Tensors(Tensors inputs, const Forward& body)> sharded_call{};
  std::unique_ptr<BlockRunner> split{};
  std::optional<Head> head{};
  std::shared_ptr<Stages> stages{};  ///< Set if the module is the model of a Pipeline.
};

/// Null if the module is not wrapped.
std::shared_ptr<Wrapper> wrapper_of(const torch::nn::Module& module, const MeshContext& mesh);

/// The module itself, under the name "", and all below it.
std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> modules_of(
    const std::shared_ptr<torch::nn::Module>& module);

}  // namespace rankwise::runtime
