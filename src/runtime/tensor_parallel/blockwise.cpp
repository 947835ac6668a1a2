#include "runtime/tensor_parallel/blockwise.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include "runtime/mesh/random.hpp"
#include "runtime/tensor_parallel/block_ops.hpp"
#include "runtime/wrapper/recording.hpp"

namespace rankwise::runtime {

void for_each_block(std::int64_t first, std::int64_t count, const Tensors& shared, const Group& group,
                    MeshContext& mesh, const std::function<void(std::int64_t)>& body) {
  namespace impl = torch::autograd::impl;
  using Weak = decltype(torch::autograd::AutogradMeta::grad_accumulator_);
  // A module's members cannot be swapped from outside. But autograd finds a leaf through its accumulator, so for each
  // block a node that leads into the tree replaces the accumulator.
  Tensors trained;
  std::vector<Tensors> copies;
  std::vector<decltype(impl::grad_accumulator({}))> accumulators;
  for (const at::Tensor& parameter : shared) {
    if (at::GradMode::is_enabled() && parameter.requires_grad()) {
      trained.push_back(parameter);
      copies.push_back(share_with_blocks(parameter, count, group));
      accumulators.push_back(impl::grad_accumulator(parameter));
    }
  }
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; i < trained.size(); ++i) {
      impl::set_grad_accumulator(trained[i], Weak(accumulators[i]));
    }
  });

  mesh.random_key = subkey(mesh.random_key, -1);
  GeneratorGuard generators(mesh.options.device);
  for (std::int64_t index = 0; index < count; ++index) {
    Tensors stand_ins;
    for (size_t i = 0; i < trained.size(); ++i) {
      impl::set_grad_accumulator(trained[i], Weak(stand_ins.emplace_back(copies[i][index].alias()).grad_fn()));
    }
    generators.seed(subkey(mesh.random_key, first + index));
    const MarksIn marks(first + index);
    body(index);
  }
}

std::vector<std::shared_ptr<Parameter>> claim_uncut(const torch::nn::Module& module, MeshContext& mesh) {
  std::vector<std::shared_ptr<Parameter>> uncut;
  for (const NamedParameter& named : parameters_of(module, mesh)) {
    if (!named.parameter->cut) {
      if (named.parameter->layers.empty()) {
        mesh.broadcast(named.parameter->original.variable_data());
      }
      named.parameter->is_blockwise = true;
      uncut.push_back(named.parameter);
    }
  }
  return uncut;
}

Tensors tensors_of(const std::vector<std::shared_ptr<Parameter>>& uncut) {
  return c10::fmap(uncut, [](const auto& parameter) { return parameter->original; });
}

void run_trial(const std::shared_ptr<torch::nn::Module>& module, bool training, MeshContext& mesh,
               const std::function<void()>& trial) {
  const at::NoGradGuard no_grad;
  const MarksIn marks(MarksIn::kTrial);
  GeneratorGuard generators(mesh.options.device);
  generators.seed(0);
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes;
  for (const auto& [name, each] : modules_of(module)) {
    modes.emplace_back(each, each->is_training());
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> values;
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [parameter, value] : values) {
      parameter.set_data(value);
    }
    // Parents come first, since `train` also sets a module's children.
    for (const auto& [each, mode] : modes) {
      each->train(mode);
    }
  });
  // Parameters are perturbed, since one that starts at zero or one would hide its effect.
  for (const NamedParameter& named : parameters_of(*module, mesh)) {
    if (const at::Tensor& own = named.parameter->original; !named.parameter->cut && own.is_floating_point()) {
      const c10::InferenceMode ordinary(false);
      const at::Tensor value = values.emplace_back(own, own.variable_data()).second;
      own.set_data(value + at::randn_like(value) / (2 * std::sqrt(own.dim() > 1 ? own.size(-1) : 1)));
    }
  }
  module->train(training);
  trial();
}

bool is_close(const at::Tensor& actual, const at::Tensor& reference) {
  if (actual.sizes() != reference.sizes()) {
    return false;
  }
  // Wide enough for float32 products that an accelerator rounds to ten bits. A fault gives an error of about one.
  const double tolerance = reference.element_size() >= 4 ? 5e-3 : 5e-2;
  const auto finite = [](const at::Tensor& tensor) { return tensor.to(at::kFloat).nan_to_num(0, 0, 0); };
  return (finite(actual) - finite(reference)).norm().item<double>() <=
         tolerance * finite(reference).norm().item<double>();
}

}  // namespace rankwise::runtime
