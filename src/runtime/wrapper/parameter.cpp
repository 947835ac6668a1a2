#include "runtime/wrapper/parameter.hpp"

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <numeric>

#include "runtime/backend/partial_sum.hpp"

namespace rankwise::runtime {
namespace {

/// LibTorch lets only a subclass remove a parameter.
struct ParameterTable : torch::nn::Module {
  static auto& of(torch::nn::Module& module) { return module.*(&ParameterTable::parameters_); }
};

}  // namespace

std::shared_ptr<Parameter> Parameter::of(const at::Tensor& tensor, MeshContext& mesh) {
  std::weak_ptr<Parameter>& known = mesh.parameters[tensor.unsafeGetTensorImpl()];
  std::shared_ptr<Parameter> parameter = known.lock();
  if (!parameter) {
    known = parameter = std::make_shared<Parameter>(Parameter{tensor, tensor.sizes().vec()});
    parameter->blocks.push_back({.tensor = tensor, .shape = parameter->shape});
    if (tensor.has_storage() && tensor.numel() > 0) {
      const auto other = std::exchange(mesh.by_address[tensor.const_data_ptr()], parameter).lock();
      parameter->first_storage = tensor.storage().getWeakStorageImpl();
      mesh.refuse_if(other && other->first_storage == parameter->first_storage, "wrapping",
                     "two parameters share their memory, which sharding would undo; to tie them, give both "
                     "layers the same tensor");
    }
  }
  return parameter;
}

void Parameter::split(const std::shared_ptr<Parameter>& parameter, Cut cut, MeshContext& mesh) {
  const at::Tensor whole = parameter->original.variable_data();
  mesh.broadcast(whole);
  parameter->cut = cut;
  parameter->block_count = mesh.options.blocks;
  parameter->is_blockwise = true;
  parameter->blocks.clear();
  for (std::int64_t block = mesh.first_block(); block < mesh.first_block() + mesh.own_blocks(); ++block) {
    at::Tensor tensor = parameter->block_of(whole, block).clone(at::MemoryFormat::Contiguous);
    tensor.requires_grad_(parameter->original.requires_grad());
    mesh.parameters[tensor.unsafeGetTensorImpl()] = parameter;
    parameter->blocks.push_back({.tensor = tensor, .index = block, .shape = tensor.sizes().vec()});
  }
  parameter->original.set_data(whole.new_empty({0}));
  parameter->original_version = parameter->original._version();
  parameter->original_is_trained = parameter->original.requires_grad();
  parameter->record_initial_version();
}

void Parameter::sync_with_original() {
  if (!cut) {
    return;
  }
  TORCH_CHECK(original._version() == original_version,
              "a weight was changed after it was cut into blocks, which has no effect; initialise a layer before you "
              "wrap it, or use load_weights");
  if (std::exchange(original_is_trained, original.requires_grad()) != original.requires_grad()) {
    std::ranges::for_each(blocks, [&](const Block& block) { block.tensor.requires_grad_(original_is_trained); });
  }
}

void Parameter::record_initial_version() {
  const bool is_whole = !cut && blocks.front().shards.empty() && layers.empty();
  initial_version = is_whole ? std::nullopt : std::optional(blocks.front().tensor._version());
}

bool Parameter::is_on(const MeshContext& mesh) const {
  const auto is_own = [&](const auto& layer) { return layer.second == mesh.pp->getRank(); };
  return layers.empty() || std::ranges::any_of(layers, is_own);
}

Sizes Parameter::widths() const { return even_split(shape[cut->dim] / cut->parts, block_count); }

std::int64_t Parameter::start_of(const Block& block) const {
  const Sizes all = widths();
  return std::reduce(all.begin(), all.begin() + block.index);
}

at::Tensor Parameter::block_of(const at::Tensor& whole, std::int64_t block) const {
  if (!cut) {
    return whole;
  }
  const std::int64_t dim = cut->dim;
  return whole.unflatten(dim, {cut->parts, -1}).tensor_split(block_count, dim + 1)[block].flatten(dim, dim + 1);
}

Parameter::Locals Parameter::values() const {
  return c10::fmap(blocks, [](const Block& block) { return block.tensor.variable_data(); });
}

Parameter::Locals Parameter::gradients() const {
  if (std::ranges::none_of(blocks, [](const Block& block) { return block.tensor.grad().defined(); })) {
    return {};
  }
  return c10::fmap(blocks, [](const Block& block) {
    const at::Tensor& gradient = block.tensor.grad();
    return gradient.defined() ? gradient.detach().to_dense() : at::zeros_like(block.tensor);
  });
}

at::Tensor Parameter::gather(const Locals& locals, const MeshContext& mesh) const {
  Tensors own;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Block& block = blocks[i];
    own.push_back(block.shards.empty()
                      ? locals[i]
                      : all_gather(mesh.fsdp, locals[i].reshape(-1), 0, block.shards).view(block.shape));
  }
  if (!cut) {
    return blocks.front().shards.empty() ? own.front().clone(at::MemoryFormat::Contiguous) : own.front();
  }
  const std::int64_t dim = cut->dim;
  std::ranges::for_each(own, [&](at::Tensor& block) { block = block.unflatten(dim, {cut->parts, -1}); });
  return all_gather_blocks(mesh.tp, own, dim + 1, widths()).flatten(dim, dim + 1);
}

at::Tensor Parameter::select(const at::Tensor& whole, const Block& block) const {
  at::Tensor values = block_of(whole, block.index);
  if (block.shards.empty()) {
    return values;
  }
  return values.reshape(-1).narrow(0, block.begin, block.tensor.numel()).view(block.tensor.sizes());
}

std::vector<NamedParameter> parameters_of(const torch::nn::Module& module, MeshContext& mesh) {
  std::vector<NamedParameter> all;
  std::unordered_map<const Parameter*, size_t> places;
  for (const auto& item : module.named_parameters()) {
    const std::shared_ptr<Parameter> parameter = Parameter::of(item.value(), mesh);
    mesh.refuse_if(parameter->cut && item.value().is_same(parameter->original), item.key(),
                   "it is tied to a weight that tensor parallelism has cut; cut this layer alike");
    const std::string name = parameter->cut ? item.key().substr(0, item.key().rfind('#')) : item.key();
    const auto [place, is_new] = places.emplace(parameter.get(), all.size());
    if (is_new) {
      all.push_back({name, {}, parameter});
    } else if (NamedParameter& known = all[place->second];
               known.name != name && std::ranges::count(known.aliases, name) == 0) {
      known.aliases.push_back(name);
    }
  }
  return all;
}

void register_assigned_weight(torch::nn::Module& module) {
  const auto* linear = module.as<torch::nn::LinearImpl>();
  const auto* embedding = module.as<torch::nn::EmbeddingImpl>();
  at::Tensor* listed = ParameterTable::of(module).find("weight");
  if (listed != nullptr && (linear != nullptr || embedding != nullptr)) {
    *listed = linear != nullptr ? linear->weight : embedding->weight;
  }
}

void register_blocks(torch::nn::Module& module, const std::string& name, const Parameter& parameter) {
  auto& table = ParameterTable::of(module);
  if (table.contains(name)) {
    table.erase(name);
  }
  for (const Block& block : parameter.blocks) {
    table.insert(fmt::format("{}#{}", name, block.index), block.tensor);
  }
}

LocalParameter::LocalParameter(const Parameter& parameter, const Parameter::Locals& locals) {
  const std::int64_t elements = c10::multiply_integers(parameter.shape);
  std::map<std::int64_t, at::Tensor> stretches;
  for (size_t i = 0; i < locals.size(); ++i) {
    const Block& block = parameter.blocks[i];
    // A block is rows of `length` elements, which lie `stride` apart in the whole tensor, from `first` on.
    std::int64_t first = 0;
    std::int64_t length = elements;
    std::int64_t stride = elements;
    if (const auto& cut = parameter.cut) {
      const Sizes widths = parameter.widths();
      const std::int64_t inner = c10::multiply_integers(at::IntArrayRef(parameter.shape).slice(cut->dim + 1));
      first = parameter.start_of(block) * inner;
      length = widths[block.index] * inner;
      stride = parameter.shape[cut->dim] / cut->parts * inner;
    }
    const at::Tensor flat = locals[i].reshape(-1);
    for (std::int64_t done = 0; done < flat.numel();) {
      const auto [row, column] = std::div(block.begin + done, length);
      const std::int64_t count = std::min(length - column, flat.numel() - done);
      stretches[first + (row * stride) + column] = flat.narrow(0, done, count);
      done += count;
    }
  }
  Tensors parts{locals.front().new_empty({0})};
  for (const auto& [start, values] : stretches) {
    parts.push_back(values);
    if (runs.empty() || runs.back().first + runs.back().second != start) {
      runs.emplace_back(start, 0);
    }
    runs.back().second += values.numel();
  }
  data = at::cat(parts);
  is_whole = data.numel() == elements;
  data = is_whole ? data.view(parameter.shape) : data;
}

}  // namespace rankwise::runtime
