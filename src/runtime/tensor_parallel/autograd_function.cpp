#include "runtime/trainer/closure.hpp"

#include <torch/csrc/autograd/custom_function.h>

namespace rankwise::parallel {
namespace {

using torch::autograd::AutogradContext;

struct BackwardBody final : torch::CustomClassHolder {
  decltype(Computed::backward) run;
};

struct ByBlocks : torch::autograd::Function<ByBlocks> {
  static Tensors forward(AutogradContext* context, at::TensorList /*inputs*/, const std::function<Computed()>* body) {
    Computed computed = (*body)();
    auto backward = c10::make_intrusive<BackwardBody>();
    backward->run = std::move(computed.backward);
    context->saved_data["backward"] = c10::IValue::make_capsule(std::move(backward));
    context->save_for_backward(std::move(computed.saved));
    return std::move(computed.outputs);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "tensor and sequence parallelism have no second derivative");
    const auto held = context->saved_data["backward"].toCapsule();
    Tensors result = static_cast<BackwardBody&>(*held).run(gradients, context->get_saved_variables());
    result.emplace_back();
    return result;
  }
};

}  // namespace

Tensors differentiable(const Tensors& inputs, const std::function<Computed()>& forward) {
  return ByBlocks::apply(at::TensorList(inputs), &forward);
}

}  // namespace rankwise::parallel
