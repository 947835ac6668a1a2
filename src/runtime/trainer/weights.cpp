#include "runtime/trainer/weights.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/atomic_file.hpp"
#include "base/error.hpp"
#include "runtime/trainer/exchange.hpp"
#include "runtime/trainer/stages.hpp"
#include "tensor/aten/dtype.hpp"
#include "tensor/io/safetensors.hpp"

namespace rankwise {
namespace {

Weights make_all(const std::vector<parallel::Entry>& entries) {
  Weights weights;
  std::ranges::for_each(entries, [&](const parallel::Entry& entry) { weights[entry.name] = entry.make(); });
  return weights;
}

}  // namespace

namespace parallel {

Entry entry_of(std::string name, const at::Tensor& tensor) {
  return {std::move(name), tensor.sizes().vec(), tensor.scalar_type(), tensor.is_cpu(),
          [tensor] { return tensor.detach().clone(); }};
}

Entry entry_of(std::string name, const std::shared_ptr<Parameter>& parameter, Parameter::Locals locals,
               const Context& mesh) {
  const at::Tensor first = locals.front();
  return {std::move(name), parameter->shape, first.scalar_type(), first.is_cpu(),
          [parameter, locals = std::move(locals), &mesh] { return parameter->gather(locals, mesh); }};
}

void add_from_stage(std::vector<Entry>& entries, int owner, const Context& mesh,
                    const std::function<std::vector<Entry>()>& list) {
  std::vector<Entry> own = mesh.pp->getRank() == owner ? list() : std::vector<Entry>();
  if (mesh.pp->getSize() == 1) {
    std::ranges::move(own, std::back_inserter(entries));
    return;
  }
  using Row = std::tuple<std::string, Sizes, at::ScalarType, bool>;
  std::vector<Row> rows;
  std::ranges::for_each(own,
                        [&](const Entry& each) { rows.emplace_back(each.name, each.shape, each.dtype, each.is_cpu); });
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

std::vector<Entry> entries_of(const Wrapper& model) {
  std::vector<Entry> entries;
  const Context& mesh = *model.mesh;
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

void write_entries(const std::filesystem::path& file, const std::vector<Entry>& entries, const Context& mesh) {
  std::vector<std::pair<std::string, tensor::TensorView>> table;
  for (const Entry& entry : entries) {
    const std::optional<tensor::DType> dtype = tensor::dtype_of(entry.dtype);
    TORCH_CHECK_VALUE(dtype, "cannot write ", file.string(), ": safetensors has no ", entry.dtype, " for ", entry.name);
    table.emplace_back(entry.name, tensor::TensorView{*dtype, entry.shape});
  }
  // After a failure the writer still takes part in the gathers, or the others would wait for it.
  std::string failure;
  std::optional<base::AtomicFile> draft;
  const auto write = [&](const std::function<void()>& action) {
    try {
      mesh.is_first_rank() && failure.empty() ? action() : void();
    } catch (const base::Error& error) {
      failure = error.what();
    }
  };
  write([&] { draft.emplace(file, true).append(tensor::safetensors_header(table)); });
  mesh.share_failure(failure);
  for (const Entry& entry : entries) {
    const at::Tensor whole = entry.make();
    write([&] {
      const at::Tensor host = whole.cpu().contiguous();
      draft->append({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
    });
  }
  write([&] { draft->publish(); });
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
      for (const Piece& piece : parameter->pieces) {
        is_here ? void(piece.tensor.copy_(parameter->select(whole, piece))) : void();
      }
      parameter->seal();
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

}  // namespace parallel

Weights read_safetensors(const std::filesystem::path& file) {
  Weights weights;
  try {
    for (const auto& [name, tensor] : tensor::map_safetensors(file)) {
      const auto options = at::TensorOptions(tensor::scalar_type_of(tensor.dtype));
      // The mapping is read-only. `from_blob` has no way to say so.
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
  std::vector<parallel::Entry> entries;
  parallel::Context& mesh = *wrapper().mesh;
  for (const parallel::NamedParameter& named : parameters_of(*wrapper().module, mesh)) {
    add_from_stage(entries, named.parameter->owner(), mesh, [&] {
      const parallel::Tensors locals = named.parameter->gradients();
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
