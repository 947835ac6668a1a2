#include "runtime/trainer/weights.hpp"

#include <nlohmann/json.hpp>

#include "base/atomic_file.hpp"
#include "base/error.hpp"
#include "runtime/pipeline/stages.hpp"
#include "tensor/aten/dtype.hpp"
#include "tensor/io/safetensors.hpp"

namespace rankwise {

namespace runtime {

StateEntry entry_of(std::string name, const at::Tensor& tensor) {
  return {std::move(name), tensor.sizes().vec(), tensor.scalar_type(), tensor.is_cpu(),
          [tensor] { return tensor.detach().clone(); }};
}

StateEntry entry_of(std::string name, const std::shared_ptr<Parameter>& parameter, Parameter::Locals locals,
                    const MeshContext& mesh) {
  const at::Tensor first = locals.front();
  return {std::move(name), parameter->shape, first.scalar_type(), first.is_cpu(),
          [parameter, locals = std::move(locals), &mesh] { return parameter->gather(locals, mesh); }};
}

void add_from_stage(std::vector<StateEntry>& entries, int owner, const MeshContext& mesh,
                    const std::function<std::vector<StateEntry>()>& list) {
  std::vector<StateEntry> own = mesh.pp->getRank() == owner ? list() : std::vector<StateEntry>();
  if (mesh.pp->getSize() == 1) {
    std::ranges::move(own, std::back_inserter(entries));
    return;
  }
  using Row = std::tuple<std::string, Sizes, at::ScalarType, bool>;
  auto rows =
      c10::fmap(own, [](const StateEntry& each) { return Row(each.name, each.shape, each.dtype, each.is_cpu); });
  std::string table;
  nlohmann::json::to_cbor(rows, table);
  rows = nlohmann::json::from_cbor(all_gather(mesh.pp, table)[owner]);
  for (size_t i = 0; const auto& [name, shape, dtype, is_cpu] : rows) {
    const auto options = at::dtype(dtype).device(is_cpu ? at::kCPU : mesh.options.device);
    const auto empty = [options, sizes = shape] { return at::empty(sizes, options); };
    entries.push_back({name, shape, dtype, is_cpu, [make = own.empty() ? empty : own[i++].make, owner, &mesh] {
                         at::Tensor whole = make();
                         broadcast(mesh.pp, whole, owner);
                         return whole;
                       }});
  }
}

std::vector<StateEntry> entries_of(const Wrapper& model) {
  std::vector<StateEntry> entries;
  const MeshContext& mesh = *model.mesh;
  for (const NamedParameter& named : parameters_of(*model.module, *model.mesh)) {
    add_from_stage(entries, named.parameter->owner(), mesh,
                   [&] { return std::vector{entry_of(named.name, named.parameter, named.parameter->values(), mesh)}; });
  }
  for (const auto& buffer : model.module->named_buffers()) {
    add_from_stage(entries, model.stages ? model.stages->owner_of(buffer.value()) : 0, mesh,
                   [&] { return std::vector{entry_of(buffer.key(), buffer.value())}; });
  }
  return entries;
}

void write_entries(const std::filesystem::path& file, const std::vector<StateEntry>& entries, const MeshContext& mesh) {
  std::vector<std::pair<std::string, tensor::TensorView>> table;
  for (const StateEntry& entry : entries) {
    const std::optional<tensor::DType> dtype = tensor::dtype_of(entry.dtype);
    TORCH_CHECK_VALUE(dtype, "cannot write ", file.string(), ": safetensors has no ", entry.dtype, " for ", entry.name);
    table.emplace_back(entry.name, tensor::TensorView{*dtype, entry.shape});
  }
  // After a failure the writer still takes part in the gathers, or the others would wait for it.
  std::string failure;
  std::optional<base::AtomicFile> temporary;
  const auto write = [&](const std::function<void()>& action) {
    try {
      mesh.is_first_rank() && failure.empty() ? action() : void();
    } catch (const base::Error& error) {
      failure = error.what();
    }
  };
  write([&] { temporary.emplace(file, true).append(tensor::safetensors_header(table)); });
  mesh.share_failure(failure);
  for (const StateEntry& entry : entries) {
    const at::Tensor whole = entry.make();
    write([&] {
      const at::Tensor host = whole.cpu().contiguous();
      temporary->append({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
    });
  }
  write([&] { temporary->publish(); });
  mesh.share_failure(failure);
}

const at::Tensor& find_weight(const Weights& weights, const std::string& name, at::IntArrayRef shape) {
  const auto found = weights.find(name);
  TORCH_CHECK_VALUE(found != weights.end(), "there is no tensor named ", name);
  TORCH_CHECK_VALUE(found->second.sizes() == shape, name, " has shape ", found->second.sizes(), ", expected ", shape);
  return found->second;
}

std::function<void()> prepare_to_load(const Weights& weights, const Wrapper& model) {
  if (model.stages) {
    model.stages->require_complete(model, "load_weights");
  }
  std::vector<std::function<void()>> copies;
  for (const NamedParameter& named : parameters_of(*model.module, *model.mesh)) {
    const auto alias = std::ranges::find_if(named.aliases, [&](const auto& name) { return weights.contains(name); });
    const std::string& name = weights.contains(named.name) || alias == named.aliases.end() ? named.name : *alias;
    copies.emplace_back([parameter = named.parameter, whole = find_weight(weights, name, named.parameter->shape),
                         is_here = named.parameter->is_on(*model.mesh)] {
      for (const Block& block : parameter->blocks) {
        is_here ? void(block.tensor.copy_(parameter->select(whole, block))) : void();
      }
      parameter->record_initial_version();
    });
  }
  for (const auto& buffer : model.module->named_buffers()) {
    copies.emplace_back([tensor = buffer.value(), whole = find_weight(weights, buffer.key(), buffer->sizes())] {
      tensor.copy_(whole);
    });
  }
  return [copies = std::move(copies)] {
    const at::NoGradGuard no_grad;
    std::ranges::for_each(copies, &std::function<void()>::operator());
  };
}

static Weights make_all(const std::vector<StateEntry>& entries) {
  Weights weights;
  std::ranges::for_each(entries, [&](const StateEntry& entry) { weights[entry.name] = entry.make(); });
  return weights;
}

}  // namespace runtime

using namespace runtime;

Weights read_safetensors(const std::filesystem::path& file) {
  Weights weights;
  try {
    for (const auto& [name, tensor] : tensor::map_safetensors(file)) {
      const auto options = at::TensorOptions(tensor::scalar_type_of(tensor.dtype));
      // The mapping is read-only, but `from_blob` takes only a mutable pointer.
      void* data = const_cast<std::byte*>(tensor.data);
      weights[name] = tensor.numel() == 0
                          ? at::empty(tensor.shape, options)
                          : at::from_blob(data, tensor.shape, [owner = tensor.owner](void* /*data*/) {}, options);
    }
  } catch (const base::Error& error) {
    TORCH_CHECK_VALUE(false, error.what());
  }
  return weights;
}

Weights AnyParallel::gather_weights() const { return make_all(entries_of(wrapper())); }

Weights AnyParallel::gather_gradients() const {
  std::vector<StateEntry> entries;
  MeshContext& mesh = *wrapper().mesh;
  for (const NamedParameter& named : parameters_of(*wrapper().module, mesh)) {
    add_from_stage(entries, named.parameter->owner(), mesh, [&] {
      const Tensors locals = named.parameter->gradients();
      return locals.empty() ? decltype(entries)() : std::vector{entry_of(named.name, named.parameter, locals, mesh)};
    });
  }
  return make_all(entries);
}

void AnyParallel::load_weights(const Weights& weights) const { prepare_to_load(weights, wrapper())(); }

void AnyParallel::save_weights(const std::filesystem::path& file) const {
  write_entries(file, entries_of(wrapper()), *wrapper().mesh);
}

}  // namespace rankwise
