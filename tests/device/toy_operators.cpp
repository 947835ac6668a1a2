// Every operator for the test device, by way of the CPU's kernels.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include "device/toy_device.hpp"

namespace rankwise::toy {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }

  // The contents are lost, which FSDP does not mind.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    const c10::DeviceGuard guard(storage.device());
    storage.set_data_ptr_noswap(memory()->allocate(bytes));
    storage.set_nbytes(bytes);
  }
};

at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, std::int64_t offset, at::IntArrayRef sizes,
                        at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

const at::Tensor& resize_in_place(const at::Tensor& tensor, at::IntArrayRef sizes,
                                  std::optional<at::MemoryFormat> /*format*/) {
  if (at::Tensor handle = tensor; tensor.sizes() != sizes) {
    const at::Tensor fresh = at::empty(sizes, tensor.options());
    set_storage(handle, fresh.storage(), 0, sizes, fresh.strides());
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return resize_in_place(to, from.sizes(), std::nullopt).copy_(from);
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

c10::IValue for_kernel(const c10::IValue& argument) {
  if (argument.isTensorList()) {
    std::vector<at::Tensor> tensors = argument.toTensorVector();
    std::ranges::transform(tensors, tensors.begin(),
                           [](const at::Tensor& each) { return for_kernel(each).toTensor(); });
    return tensors;
  }
  const bool is_on_device = argument.isTensor() && argument.toTensor().defined() && !argument.toTensor().is_cpu();
  return is_on_device ? on_host(argument.toTensor()) : argument;
}

// The one tensor that the operator writes and returns, if it has its size already. The call need then not wait.
std::optional<at::Tensor> known_result(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const auto is_other_list = [](const c10::IValue& value) {
    return value.isOptionalTensorList() && !value.isTensorList();
  };
  const bool resizes_result = schema.name().find("_loss") != std::string::npos;
  if (schema.returns().size() != 1 || resizes_result || op.hasTag(at::Tag::nondeterministic_seeded) ||
      op.hasTag(at::Tag::dynamic_output_shape) || std::ranges::any_of(arguments, is_other_list)) {
    return std::nullopt;
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite() && arguments[i].isTensor() && arguments[i].toTensor().numel() > 0) {
      return arguments[i].toTensor().is_cpu() ? std::nullopt : std::optional(arguments[i].toTensor());
    }
  }
  return std::nullopt;
}

void run_anywhere(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count);
  const std::optional<at::Tensor> result = known_result(op, arguments);
  if (!result) {
    at::native::cpu_fallback(op, stack);
    return;
  }
  torch::jit::Stack own(count);
  std::ranges::transform(arguments, own.begin(), for_kernel);
  enqueue(current_stream(result->device()),
          [op, own]() mutable { op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &own); });
  torch::jit::drop(*stack, count);
  stack->emplace_back(*result);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(device(0).type(), memory());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("set_.source_Storage_storage_offset", &set_storage);
  library.impl("resize_", &resize_in_place);
  library.impl("_copy_from_and_resize", &resize_and_copy);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("record_stream", &record_stream);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_anywhere>());
}

}  // namespace rankwise::toy
