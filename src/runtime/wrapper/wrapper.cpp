#include "runtime/trainer/wrapper.hpp"

#include <fmt/format.h>

#include "runtime/trainer/gatherer.hpp"
#include "runtime/trainer/recording.hpp"
#include "runtime/trainer/unit.hpp"

namespace rankwise {
namespace parallel {

std::shared_ptr<Wrapper> wrapper_of(const torch::nn::Module& module, const Context& mesh) {
  const auto found = mesh.wrappers.find(&module);
  return found == mesh.wrappers.end() ? nullptr : found->second.lock();
}

std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> modules_of(
    const std::shared_ptr<torch::nn::Module>& module) {
  auto all = module->named_modules("", false).pairs();
  all.emplace(all.begin(), "", module);
  return all;
}

void Wrapper::require_unwrapped(std::string_view operation) const {
  for (const auto& [name, inner] : modules_of(module)) {
    if (const auto wrapped = wrapper_of(*inner, *mesh); wrapped && (wrapped->split || wrapped->unit)) {
      mesh->refuse(operation, fmt::format("{} is already {}", name.empty() ? "the module" : name,
                                          wrapped->split ? "run by blocks" : "sharded; split it before you shard it"));
    }
  }
}

Tensors Wrapper::around(Tensors inputs, const Forward& body) {
  TORCH_CHECK(!stages, "this module is the model of a Pipeline; call the pipeline");
  return record_call(*this, inputs, [&] { return in_unit(std::move(inputs), body); });
}

Tensors Wrapper::in_unit(Tensors inputs, const Forward& body) const {
  if (!unit) {
    return body(inputs);
  }
  // An argument that is given twice stays one tensor.
  for (const at::Tensor& input : Tensors(inputs)) {
    const auto is_it = [&](const at::Tensor& each) { return each.is_same(input); };
    if (unit->compute && input.defined() && input.is_floating_point() && std::ranges::any_of(inputs, is_it)) {
      std::ranges::replace_if(inputs, is_it, input.to(*unit->compute));
    }
  }
  return mesh->gatherer->call(unit, [&] { return body(inputs); });
}

Tensors call(Wrapper& wrapper, Tensors inputs, const Forward& forward) {
  return wrapper.around(std::move(inputs), [&](const Tensors& given) {
    return wrapper.split ? wrapper.split->run(given, forward) : forward(given);
  });
}

}  // namespace parallel

namespace {

void move_to(c10::Device device, const at::Tensor& tensor) {
  if (tensor.device().type() != device.type()) {
    tensor.set_data(tensor.variable_data().to(device));
  }
}

/// Refused at every layout, since at some it would seem to work.
void require_no_bypass(const std::shared_ptr<torch::nn::Module>& root, const parallel::Context& mesh) {
  for (const auto& [name, module] : parallel::modules_of(root)) {
    const auto is_wrapped = [&](const auto& child) { return parallel::wrapper_of(*child, mesh) != nullptr; };
    if (module->name() == "torch::nn::SequentialImpl" && std::ranges::any_of(module->children(), is_wrapped)) {
      mesh.refuse(name.empty() ? "Sequential" : name,
                  "a Sequential would call its layers and not their wrappers; call the wrappers in a loop of your own");
    }
  }
}

}  // namespace

AnyParallel::AnyParallel(std::shared_ptr<torch::nn::Module> module, const Mesh& mesh) {
  TORCH_CHECK_VALUE(module, "cannot wrap a module that is null");
  const auto& context = parallel::Context::of(mesh);
  wrapper_ = parallel::wrapper_of(*module, *context);
  if (!wrapper_) {
    require_no_bypass(module, *context);
    for (const auto& [name, each] : parallel::modules_of(module)) {
      parallel::register_assigned_weight(*each);
    }
    wrapper_ = std::make_shared<parallel::Wrapper>(parallel::Wrapper{std::move(module), context});
    for (const at::Tensor& tensor : wrapper_->module->parameters()) {
      move_to(context->options.device, tensor);
    }
    for (const at::Tensor& tensor : wrapper_->module->buffers()) {
      move_to(context->options.device, tensor);
    }
    context->wrappers[wrapper_->module.get()] = wrapper_;
  }
}

parallel::Wrapper& AnyParallel::wrapper() const {
  TORCH_CHECK_VALUE(wrapper_, "this Parallel is empty; assign it the result of a wrapper such as fully_shard");
  return *wrapper_;
}

std::vector<at::Tensor> AnyParallel::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const parallel::NamedParameter& named : parallel::parameters_of(*wrapper().module, *wrapper().mesh)) {
    if (named.parameter->is_on(*wrapper().mesh)) {
      std::ranges::transform(named.parameter->pieces, std::back_inserter(tensors), &parallel::Piece::tensor);
    }
  }
  return tensors;
}

}  // namespace rankwise
