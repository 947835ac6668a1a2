#include "runtime/trainer/norm.hpp"

#include "runtime/backend/tensor_reduce.hpp"

namespace rankwise::runtime {
namespace {

/// The norm of each row, summed in a fixed order. An accelerator's reduction picks its order by the number of rows.
at::Tensor norms_by_halving(const at::Tensor& rows) {
  at::Tensor sums = rows.to(widened(rows.scalar_type())).square();
  for (std::int64_t width = kShardAlignment / 2; width > 0; width /= 2) {
    sums = sums.narrow(1, 0, width) + sums.narrow(1, width, width);
  }
  return sums.view(-1).sqrt();
}

/// Writes the norm of each chunk of kShardAlignment elements of a shard.
void chunk_norms(const at::Tensor& shard, const at::Tensor& norms) {
  const at::Tensor flat = (shard.is_complex() ? shard.abs() : shard).reshape(-1);
  const std::int64_t whole = flat.numel() / kShardAlignment;
  const at::Tensor rows = flat.narrow(0, 0, whole * kShardAlignment).view({whole, kShardAlignment});
  norms.narrow(0, 0, whole)
      .copy_(flat.is_cpu() ? at::linalg_vector_norm(rows, 2, 1, false, widened(flat.scalar_type()))
                           : norms_by_halving(rows));
  if (const at::Tensor rest = flat.slice(0, whole * kShardAlignment); rest.numel() > 0) {
    norms.narrow(0, whole, 1).copy_(norms_by_halving(at::pad(rest, {0, kShardAlignment - rest.numel()}).unsqueeze(0)));
  }
}

/// The index of each block's first chunk among the parameter's chunks, followed by their total number.
Sizes chunk_bounds(const Parameter& parameter) {
  const std::int64_t elements = c10::multiply_integers(parameter.shape);
  if (!parameter.cut) {
    return {0, aligned_chunks(elements)};
  }
  Sizes bounds{0};
  for (const std::int64_t width : parameter.widths()) {
    const std::int64_t across = elements / parameter.shape[parameter.cut->dim];
    bounds.push_back(bounds.back() + aligned_chunks(across * width * parameter.cut->parts));
  }
  return bounds;
}

}  // namespace

// Every chunk of the model has a fixed place in one vector, and one rank that fills it. The sums over ranks only add
// zeros, so they are exact.
double gradient_norm(const std::vector<NamedParameter>& parameters, const MeshContext& mesh) {
  std::int64_t count = 0;
  for (const NamedParameter& named : parameters) {
    count += chunk_bounds(*named.parameter).back();
  }
  const at::Tensor norms = at::zeros({count}, at::TensorOptions(mesh.options.device).dtype(at::kDouble));
  std::int64_t first = 0;
  for (const NamedParameter& named : parameters) {
    const Parameter& parameter = *named.parameter;
    const Sizes bounds = chunk_bounds(parameter);
    const bool is_own = parameter.owner() == mesh.pp->getRank() && (parameter.cut || mesh.tp->getRank() == 0);
    const Tensors gradients = is_own ? parameter.gradients() : Tensors();
    for (size_t i = 0; i < gradients.size(); ++i) {
      const Block& block = parameter.blocks[i];
      chunk_norms(gradients[i], norms.slice(0, first + bounds[block.index] + (block.begin / kShardAlignment)));
    }
    first += bounds.back();
  }
  all_reduce(mesh.fsdp, norms);
  all_reduce(mesh.tp, norms);
  all_reduce(mesh.pp, norms);
  return std::sqrt(norms.square().sum().item<double>());
}

void require_equal_copies(const std::vector<NamedParameter>& parameters, const MeshContext& mesh) {
  if (mesh.tp->getSize() == 1) {
    return;
  }
  std::string failure;
  for (const NamedParameter& named : parameters) {
    if (named.parameter->cut || !named.parameter->is_on(mesh)) {
      continue;
    }
    const Tensors gradients = named.parameter->gradients();
    const at::Tensor own = gradients.empty() ? at::zeros_like(named.parameter->values().front()) : gradients.front();
    const at::Tensor first = own.clone();
    broadcast(mesh.tp, first);
    if (failure.empty() && !at::allclose(own, first, 0, 0, true)) {
      failure = fmt::format(
          "Trainer: the gradient of {} differs between the ranks along \"tp\". They must all be given the same "
          "microbatch{}",
          named.name,
          mesh.splits_sequence() && !named.parameter->is_blockwise
              ? ", and a module that works on a split sequence must be wrapped in sequence_parallel"
              : "");
    }
  }
  mesh.share_failure(failure);
}

}  // namespace rankwise::runtime
