#include "runtime/trainer/parameter.hpp"

#include <fmt/format.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <numeric>

#include "runtime/backend/partial_sum.hpp"
#include "runtime/trainer/exchange.hpp"

namespace rankwise::parallel {
namespace {

/// LibTorch lets only a subclass remove a parameter.
struct ParameterTable : torch::nn::Module {
  static auto& of(torch::nn::Module& module) { return module.*(&ParameterTable::parameters_); }
};

}  // namespace

std::shared_ptr<Parameter> Parameter::of(const at::Tensor& tensor, Context& mesh) {
  std::weak_ptr<Parameter>& known = mesh.parameters[tensor.unsafeGetTensorImpl()];
  std::shared_ptr<Parameter> parameter = known.lock();
  if (!parameter) {
    known = parameter = std::make_shared<Parameter>(Parameter{tensor, tensor.sizes().vec()});
    parameter->pieces.push_back({.tensor = tensor, .shape = parameter->shape});
    if (tensor.has_storage() && tensor.numel() > 0) {
      const auto other = std::exchange(mesh.by_address[tensor.const_data_ptr()], parameter).lock();
      parameter->first_storage = tensor.storage().getWeakStorageImpl();
      if (other && other->first_storage == parameter->first_storage) {
        mesh.refuse("wrapping",
                    "two parameters share their memory, which sharding would undo; to tie them, give both "
                    "layers the same tensor");
      }
    }
  }
  return parameter;
}

void Parameter::split(const std::shared_ptr<Parameter>& parameter, Cut cut, Context& mesh) {
  const at::Tensor whole = parameter->original.variable_data();
  mesh.broadcast(whole);
  parameter->cut = cut;
  parameter->blocks = mesh.options.blocks;
  parameter->is_blockwise = true;
  parameter->pieces.clear();
  for (std::int64_t block = mesh.first_block(); block < mesh.first_block() + mesh.own_blocks(); ++block) {
    at::Tensor tensor = parameter->block_of(whole, block).clone(at::MemoryFormat::Contiguous);
    tensor.requires_grad_(parameter->original.requires_grad());
    mesh.parameters[tensor.unsafeGetTensorImpl()] = parameter;
    parameter->pieces.push_back({.tensor = tensor, .block = block, .shape = tensor.sizes().vec()});
  }
  parameter->original.set_data(whole.new_empty({0}));
  parameter->original_version = parameter->original._version();
  parameter->original_is_trained = parameter->original.requires_grad();
  parameter->seal();
}

void Parameter::follow_original() {
  if (!cut) {
    return;
  }
  TORCH_CHECK(original._version() == original_version,
              "a weight was changed after it was cut into blocks, which has no effect; initialise a layer before you "
              "wrap it, or use load_weights");
  if (std::exchange(original_is_trained, original.requires_grad()) != original.requires_grad()) {
    std::ranges::for_each(pieces, [&](const Piece& piece) { piece.tensor.requires_grad_(original_is_trained); });
  }
}

void Parameter::seal() {
  const bool is_whole = !cut && pieces.front().shards.empty() && layers.empty();
  sealed_version = is_whole ? std::nullopt : std::optional(pieces.front().tensor._version());
}

bool Parameter::is_on(const Context& mesh) const {
  const auto is_own = [&](const auto& layer) { return layer.second == mesh.pp->getRank(); };
  return layers.empty() || std::ranges::any_of(layers, is_own);
}

Sizes Parameter::widths() const { return comm::even_split(shape[cut->dim] / cut->parts, blocks); }

std::int64_t Parameter::start_of(const Piece& piece) const {
  const Sizes all = widths();
  return std::reduce(all.begin(), all.begin() + piece.block);
}

at::Tensor Parameter::block_of(const at::Tensor& whole, std::int64_t block) const {
  if (!cut) {
    return whole;
  }
  const std::int64_t dim = cut->dim;
  return whole.unflatten(dim, {cut->parts, -1}).tensor_split(blocks, dim + 1)[block].flatten(dim, dim + 1);
}

Parameter::Locals Parameter::values() const {
  Locals locals;
  std::ranges::transform(pieces, std::back_inserter(locals), &at::Tensor::variable_data, &Piece::tensor);
  return locals;
}

Parameter::Locals Parameter::gradients() const {
  Locals locals;
  if (std::ranges::any_of(pieces, [](const Piece& piece) { return piece.tensor.grad().defined(); })) {
    for (const Piece& piece : pieces) {
      const at::Tensor& gradient = piece.tensor.grad();
      locals.push_back(gradient.defined() ? gradient.detach().to_dense() : at::zeros_like(piece.tensor));
    }
  }
  return locals;
}

at::Tensor Parameter::gather(const Locals& locals, const Context& mesh) const {
  Tensors own;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = pieces[i];
    own.push_back(piece.shards.empty()
                      ? locals[i]
                      : all_gather(mesh.fsdp, locals[i].reshape(-1), 0, piece.shards).view(piece.shape));
  }
  if (!cut) {
    return pieces.front().shards.empty() ? own.front().clone(at::MemoryFormat::Contiguous) : own.front();
  }
  const std::int64_t dim = cut->dim;
  std::ranges::for_each(own, [&](at::Tensor& block) { block = block.unflatten(dim, {cut->parts, -1}); });
  return all_gather_blocks(mesh.tp, own, dim + 1, widths()).flatten(dim, dim + 1);
}

at::Tensor Parameter::select(const at::Tensor& whole, const Piece& piece) const {
  at::Tensor block = block_of(whole, piece.block);
  if (piece.shards.empty()) {
    return block;
  }
  return block.reshape(-1).narrow(0, piece.begin, piece.tensor.numel()).view(piece.tensor.sizes());
}

std::vector<NamedParameter> parameters_of(const torch::nn::Module& module, Context& mesh) {
  std::vector<NamedParameter> all;
  std::unordered_map<const Parameter*, size_t> places;
  for (const auto& item : module.named_parameters()) {
    const std::shared_ptr<Parameter> parameter = Parameter::of(item.value(), mesh);
    if (parameter->cut && item.value().is_same(parameter->original)) {
      mesh.refuse(item.key(), "it is tied to a weight that tensor parallelism has cut; cut this layer alike");
    }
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

void register_pieces(torch::nn::Module& module, const std::string& name, const Parameter& parameter) {
  auto& table = ParameterTable::of(module);
  if (table.contains(name)) {
    table.erase(name);
  }
  for (const Piece& piece : parameter.pieces) {
    table.insert(fmt::format("{}#{}", name, piece.block), piece.tensor);
  }
}

}  // namespace rankwise::parallel
