#include "operators/judge/call.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <cstring>
#include <ranges>

#include "operators/judge/elements.hpp"
#include "tensor/aten/storages.hpp"
#include "tensor/strided.hpp"

namespace rankwise::operators {
namespace {

using tensor::storage_of;

// Libraries choose their kernels by the alignment of a pointer, up to this many bytes. As many are watched on either
// side of a tensor that is written to.
constexpr std::int64_t kMargin = 256;

// Batch norm updates its running statistics, although most of its schemas do not say so.
bool is_written(const c10::Argument& argument, const Traits& traits) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         (argument.name().starts_with("running_") && !traits.family.ends_with("backward"));
}

at::Tensor moved_to(const at::Tensor& tensor, const c10::Storage& storage, std::int64_t bytes_dropped) {
  const std::int64_t offset =
      tensor.numel() == 0 ? 0 : tensor.storage_offset() - (bytes_dropped / tensor.element_size());
  at::Tensor moved = view_of(storage, tensor.scalar_type(), tensor.sizes(), tensor.strides(), offset);
  moved._set_conj(tensor.is_conj());
  moved._set_neg(tensor.is_neg());
  return moved;
}

// Gives `sharing`, which lie in one storage, one copy of the part that they use.
void copy_storage(const std::vector<Operand*>& sharing) {
  const c10::Storage storage = sharing.front()->values.storage();
  const auto size = static_cast<std::int64_t>(storage.nbytes());
  std::int64_t begin = size;
  std::int64_t end = 0;
  std::int64_t margin = 0;
  for (const Operand* operand : sharing) {
    if (const auto [first, last] = byte_range(operand->values); last > 0) {
      begin = std::min(begin, first);
      end = std::max(end, last);
      margin = operand->is_written ? kMargin : margin;
    }
  }
  begin = std::max<std::int64_t>(std::min(begin, end) - margin, 0) / kMargin * kMargin;
  const c10::Storage copy = copy_to_host(storage, begin, std::min(size, end + margin), /*size=*/end + margin - begin);
  std::ranges::for_each(sharing, [&](Operand* operand) { operand->values = moved_to(operand->values, copy, begin); });
}

void copy_storages(std::vector<Operand>& operands) {
  std::map<const c10::StorageImpl*, std::vector<Operand*>> by_storage;
  std::ranges::for_each(operands,
                        [&](Operand& operand) { by_storage[storage_of(operand.values)].push_back(&operand); });
  std::ranges::for_each(by_storage | std::views::values, copy_storage);
}

c10::Storage copy_to_device(const c10::Storage& storage, at::Device device) {
  const auto size = static_cast<std::int64_t>(storage.nbytes());
  if (device.is_cpu()) {
    return copy_to_host(storage, 0, size, size);
  }
  const at::Tensor bytes = at::empty({size}, at::TensorOptions(device).dtype(at::kByte));
  return (size == 0 ? bytes : bytes.copy_(view_of(storage, at::kByte, size, 1, 0))).storage();
}

c10::IValue with_tensors(const c10::IValue& value, std::vector<at::Tensor>::const_iterator& next) {
  if (value.isTensor() && value.toTensor().defined()) {
    return *next++;
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList list(value.toList().elementType());
  std::ranges::for_each(value.toListRef(), [&](const c10::IValue& item) { list.push_back(with_tensors(item, next)); });
  return list;
}

// Whether `after` differs from the storage of `operand` in a byte that the call may not write.
bool is_damaged(const Call& call, const Operand& operand, const c10::Storage& after) {
  const std::byte* before = bytes_of(operand.values.storage());
  const auto size = static_cast<std::int64_t>(operand.values.storage().nbytes());
  const auto differs = [&](std::int64_t begin, std::int64_t end) {
    return end > begin && std::memcmp(before + begin, bytes_of(after) + begin, end - begin) != 0;
  };
  std::vector<at::Tensor> written;
  for (const Operand& other : call.operands) {
    if (other.is_written && storage_of(other.values) == storage_of(operand.values)) {
      written.push_back(other.values);
    }
  }
  if (written.empty() || (written.size() == 1 && written[0].is_non_overlapping_and_dense())) {
    const auto [begin, end] = written.empty() ? std::pair<std::int64_t, std::int64_t>{} : byte_range(written[0]);
    return differs(0, begin) || differs(end, size);
  }
  const std::vector<std::byte> writable = call.writable_bytes(operand);
  return std::ranges::any_of(std::views::iota(std::int64_t{0}, size), [&](std::int64_t i) {
    return writable[i] == std::byte{0} && before[i] != bytes_of(after)[i];
  });
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  return tensor::has_own_storage(tensor) && is_readable(tensor.scalar_type()) && !tensor._is_zerotensor() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         byte_range(tensor).second <= static_cast<std::int64_t>(tensor.storage().nbytes());
}

std::vector<at::Tensor> operands_among(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors = tensor::tensors_among({values.data(), values.size()});
  std::erase_if(tensors, [](const at::Tensor& each) { return !each.defined(); });
  return tensors;
}

Call::Call(const c10::OperatorHandle& handle, const Traits& known, c10::ArrayRef<c10::IValue> given)
    : op(handle), traits(&known), arguments(given.vec()), has_grad_mode(c10::GradMode::is_enabled()) {
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::Argument& declared = op.schema().arguments()[i];
    int item = 0;
    for (const at::Tensor& each : operands_among(given[i])) {
      operands.push_back({given[i].isList() ? fmt::format("{}_{}", declared.name(), item++) : declared.name(), i, each,
                          each.device(), is_written(declared, known), each.requires_grad(),
                          each.unsafeGetTensorImpl()->is_wrapped_number()});
    }
  }
  copy_storages(operands);
}

c10::IValue Call::argument(std::string_view name) const {
  const std::optional<int> index = op.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

c10::Stack Call::stack_with(const std::vector<at::Tensor>& tensors) const {
  c10::Stack stack;
  auto next = tensors.begin();
  std::ranges::for_each(arguments, [&](const c10::IValue& value) { stack.push_back(with_tensors(value, next)); });
  return stack;
}

Outputs Call::outputs_of(const std::vector<at::Tensor>& tensors, c10::ArrayRef<c10::IValue> results) const {
  Outputs outputs;
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  for (int position = 0; position < std::ssize(results); ++position) {
    const c10::IValue& result = results[position];
    if (op.schema().returns()[position].alias_info() != nullptr) {
      continue;
    }
    int item = 0;
    for (const at::Tensor& each : tensor::tensors_among({&result, 1})) {
      outputs.push_back({each, position, -1, result.isList() ? item++ : -1});
    }
  }
  const auto first_out = std::ranges::find_if(declared, &c10::Argument::is_out) - declared.begin();
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (operands[i].is_written) {
      outputs.push_back(
          {tensors[i], static_cast<int>(static_cast<std::ptrdiff_t>(operands[i].argument) - first_out), i});
    }
  }
  const c10::IValue mask = argument("output_mask");
  const bool is_evaluation = traits->family.find("batch_norm") != std::string::npos &&
                             !traits->family.ends_with("backward") &&
                             (argument("training") == c10::IValue(false) || traits->family.ends_with("no_training") ||
                              traits->family.ends_with("no_update"));
  std::erase_if(outputs, [&](const Output& output) {
    const bool is_masked = mask.isBoolList() && output.position >= 0 &&
                           output.position < std::ssize(mask.toListRef()) &&
                           !mask.toListRef()[output.position].toBool();
    return output.position >= 0 && (is_masked || (is_evaluation && output.position > 0) ||
                                    ((traits->judged_outputs >> output.position) & 1U) == 0);
  });
  return outputs;
}

Outputs Call::on_host(Outputs outputs) const {
  // A copy that does not block has not yet filled its tensor on the host.
  if (const at::Device used = device(); !used.is_cpu() && argument("non_blocking") == c10::IValue(true)) {
    c10::impl::VirtualGuardImpl(used.type()).getStream(used).synchronize();
  }
  for (Output& output : outputs) {
    TORCH_CHECK_TYPE(!output.tensor.defined() || is_plain(output.tensor), "its result is not a dense tensor");
    output.tensor = output.tensor.defined() ? copy_to_host(output.tensor) : at::Tensor();
  }
  return outputs;
}

std::vector<std::byte> Call::writable_bytes(const Operand& operand) const {
  std::vector<std::byte> writable(operand.values.storage().nbytes());
  const std::vector<std::byte> ones(sizeof(c10::complex<double>), std::byte{1});
  for (const Operand& other : operands) {
    const at::Tensor& values = other.values;
    if (other.is_written && storage_of(values) == storage_of(operand.values) && values.numel() > 0) {
      tensor::copy_strided(values.sizes().vec(), values.element_size(), ones.data(), tensor::Shape(values.dim()),
                           &writable[byte_range(values).first], values.strides().vec());
    }
  }
  return writable;
}

Repeat Call::repeat(const Kernel& kernel) const {
  std::map<const c10::StorageImpl*, c10::Storage> copies;
  std::vector<at::Tensor> tensors;
  for (const Operand& operand : operands) {
    c10::Storage& copy = copies[storage_of(operand.values)];
    copy = copy ? copy : copy_to_device(operand.values.storage(), operand.device);
    const at::Tensor& made = tensors.emplace_back(moved_to(operand.values, copy, 0));
    if (operand.is_number) {
      made.unsafeGetTensorImpl()->set_wrapped_number(true);
    } else if (operand.requires_grad) {
      made.set_requires_grad(true);
    }
  }
  c10::Stack stack = stack_with(tensors);
  {
    const c10::AutoGradMode mode(has_grad_mode);
    kernel(stack);
  }
  Repeat repeat{.outputs = on_host(outputs_of(tensors, stack))};
  // An argument for the result may have been resized.
  for (size_t i = 0; i < operands.size(); ++i) {
    if (tensors[i].sizes() != operands[i].values.sizes() || tensors[i].strides() != operands[i].values.strides()) {
      copies.erase(storage_of(operands[i].values));
    }
  }
  for (int i = 0; i < std::ssize(operands) && repeat.damaged < 0; ++i) {
    if (const auto copy = copies.extract(storage_of(operands[i].values))) {
      const auto size = static_cast<std::int64_t>(copy.mapped().nbytes());
      repeat.damage = copy.mapped().device().is_cpu() ? copy.mapped() : copy_to_host(copy.mapped(), 0, size, size);
      repeat.damaged = is_damaged(*this, operands[i], repeat.damage) ? i : -1;
    }
  }
  return repeat;
}

Call Call::compact(bool keeps_order) const {
  Call changed = *this;
  for (Operand& operand : changed.operands) {
    const at::Tensor dense = packed(operand.values, keeps_order);
    dense._set_conj(operand.values.is_conj());
    dense._set_neg(operand.values.is_neg());
    operand.values = dense;
  }
  return changed.trimmed();
}

Call Call::trimmed() const {
  Call changed = *this;
  copy_storages(changed.operands);
  return changed;
}

at::Device Call::device() const {
  const auto found = std::ranges::find_if(operands, [](const Operand& operand) { return !operand.device.is_cpu(); });
  const c10::IValue named = argument("device");
  return found != operands.end() ? found->device : (named.isDevice() ? named.toDevice() : at::Device(at::kCPU));
}

}  // namespace rankwise::operators
